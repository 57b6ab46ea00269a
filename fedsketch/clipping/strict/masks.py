"""Keeps Hugging Face's models from reading their attention mask.

They look whether a batch has any padding, and use another kernel if not. So one example would decide how the others
round. They leave that out when they are being traced, and here they are told that they are. Should this ever fail to
reach them, the checks see the read, and every example runs alone.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn

_in_strict_pass = ContextVar("in_strict_pass", default=False)


class _IsTracing:
    """Stands in for their `is_tracing` for good, so that no other thread can take it away during a pass."""

    def __init__(self, original: Callable[..., bool]) -> None:
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> bool:
        return _in_strict_pass.get() or self._original(*args, **kwargs)


def without_reading_masks(loss_fn: LossFn) -> LossFn:
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        masking: Any = sys.modules.get("transformers.masking_utils")
        if hasattr(masking, "is_tracing") and not isinstance(masking.is_tracing, _IsTracing):
            masking.is_tracing = _IsTracing(masking.is_tracing)
        token = _in_strict_pass.set(True)
        try:
            return loss_fn(model, batch)
        finally:
            _in_strict_pass.reset(token)

    return loss
