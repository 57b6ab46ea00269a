"""DP-SGD on one or several devices, with one small table summed in place of the gradients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsketch.distributed.optimizer import SketchedDPOptimizer
    from fedsketch.distributed.private import make_private
    from fedsketch.distributed.trainer import PrivateTrainer

__all__ = ["PrivateTrainer", "SketchedDPOptimizer", "make_private"]
_HOMES = {"PrivateTrainer": "trainer", "SketchedDPOptimizer": "optimizer", "make_private": "private"}


def __getattr__(name: str) -> Any:
    # Each needs a library that the others do without: transformers, Opacus or the accountant.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
