"""DP-SGD on one or several devices, with one small table summed in place of the gradients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsketch.distributed.optimizer import SketchedDPOptimizer
    from fedsketch.distributed.private import make_private

__all__ = ["SketchedDPOptimizer", "make_private"]
_HOMES = {"SketchedDPOptimizer": "optimizer", "make_private": "private"}


def __getattr__(name: str) -> Any:
    # Only the first needs Opacus, and only the second the accountant.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
