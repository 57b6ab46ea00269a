"""Lets a loop keep its `GradScaler`, which then has no effect.

A scaled loss would be clipped by its scaled norm. And a scale that falls, or a step that is skipped, when some example
overflows would tell of that example. So losses stay as they are, and an example that overflows adds zero.
"""

import contextlib
import gc
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

_LOCK = threading.RLock()


def _scalers() -> list[GradScaler]:
    """One refuses to step until it has scaled something, and nothing leads from an optimizer to its scaler."""
    return [x for x in gc.get_objects() if issubclass(type(x), GradScaler) and x.is_enabled()]


class Scaling:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._is_used = self._has_looked = False

    @contextlib.contextmanager
    def bypassed(self, parameters: Collection[Tensor]) -> Iterator[None]:
        """Inside, this thread's `scaler.scale(loss)` gives the loss. Afterwards a scaler finds a gradient to check."""
        thread, scale = threading.get_ident(), GradScaler.scale

        def unscaled(scaler: GradScaler, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)  # which also sets the scaler up
            self._is_used = self._is_used or threading.get_ident() == thread
            return outputs if threading.get_ident() == thread else scaled

        with _LOCK:
            GradScaler.scale = unscaled  # type: ignore[method-assign, assignment]
            try:
                for scaler in () if self._has_looked else _scalers():
                    scaler.scale(torch.zeros((), device=next(iter(parameters)).device))
                self._has_looked = True
                yield
            finally:
                GradScaler.scale = scale  # type: ignore[method-assign]
        if self._is_used:
            self._leave_a_gradient(set(parameters))

    def _leave_a_gradient(self, trained: set[Tensor]) -> None:
        """Zero, until the step puts the private one in its place."""
        held = [p for group in self._optimizer.param_groups for p in group["params"] if p in trained]
        for p in held:
            p.grad = None
        if held:
            smallest = min(held, key=lambda p: (p.dtype == torch.float16, p.numel()))  # a scaler refuses that type
            smallest.grad = torch.zeros_like(smallest)

    def before_step(self) -> None:
        """A fused optimizer would divide the gradients by the scale itself."""
        if getattr(self._optimizer, "grad_scale", None) is not None:
            self._optimizer.grad_scale = None  # type: ignore[attr-defined]
