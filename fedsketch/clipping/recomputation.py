"""Activation checkpointing. A region's second run must save the tensors that its first did, so it needs the rules too.

Torch has no public way to change that run. Where its checkpoint is not built as expected, nothing is changed, and the
model takes the general path.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


class _Wrapped:
    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


def saving_hook() -> Function | None:
    """The hook that receives what autograd saves just now."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def _enclosed(function: Any, name: str) -> Any:
    """A variable of the function's closure, or None."""
    if not inspect.isfunction(function) or name not in function.__code__.co_freevars:
        return None
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents


def wrap_second_run(hook: Function, wrap: Callable[[Function], Function]) -> bool:
    """Whether `hook` belongs to a checkpoint that will run its region again by `wrap(region)`. It is wrapped once."""
    frame: Any = _enclosed(hook, "frame")
    region = getattr(frame, "recompute_fn", None)
    if isinstance(region, _Wrapped):
        return True
    # A selective checkpoint hands back results by counting kernels, and the two runs differ in ours.
    if region is None or not isinstance(_enclosed(region, "recompute_context"), contextlib.nullcontext):
        return False
    frame.recompute_fn = _Wrapped(wrap(region))
    return True


def not_recomputed() -> contextlib.AbstractContextManager:
    """What autograd saves inside is kept, even within a checkpoint."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
