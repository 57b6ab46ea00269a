"""On a GPU, an index that is out of range ends the process. This raises an ordinary error first, as the CPU does."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _within(x: Tensor, low: float, high: float) -> Tensor:
    return (x >= low) & (x <= high)


def _classes(input: Tensor, target: Tensor, *_: Any, ignore_index: int = -100, **__: Any) -> Tensor | None:
    classes = input.shape[min(1, input.dim() - 1)]
    return None if target.is_floating_point() else _within(target, 0, classes - 1) | (target == ignore_index)


def _lookup(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor:
    return _within(input, 0, len(weight) - 1)


def _probabilities(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Tensor:
    return _within(input, 0, 1).all() & _within(target, 0, 1).all()


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return tensor >= 0 if num_classes < 0 else _within(tensor, 0, num_classes - 1)


def _along(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Tensor:
    return _within(index, 0, input.shape[dim] - 1 if input.dim() else 0)


def _subscript(input: Tensor, indices: Any, *_: Any) -> Tensor | None:
    indices = [x for x in (indices if isinstance(indices, tuple) else (indices,)) if x is not None]
    spans = [x.dim() if isinstance(x, Tensor) and x.dtype == torch.bool else int(x is not ...) for x in indices]
    axis, found = 0, []
    for index, span in zip(indices, spans, strict=True):
        if isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64):
            found.append(_within(index, -input.shape[axis], input.shape[axis] - 1).all().to(input.device))
        axis += input.dim() - sum(spans) if index is ... else span
    return torch.stack(found) if found else None


_ALONG = ("gather", "index_select", "scatter", "scatter_", "scatter_add", "scatter_add_", "index_add", "index_add_")
_VALID: dict[Callable, Callable[..., Tensor | None]] = {
    **dict.fromkeys((F.cross_entropy, F.nll_loss), _classes),
    **dict.fromkeys((F.embedding, F.embedding_bag), _lookup),
    **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), _subscript),
    **{getattr(owner, name): _along for owner in (torch, Tensor) for name in _ALONG if hasattr(owner, name)},
    F.binary_cross_entropy: _probabilities,
    F.one_hot: _one_hot,
}


class RangeChecks(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _VALID and (valid := _VALID[func](*args, **kwargs)) is not None and not valid.all():
            raise IndexError(f"{func.__name__} got a value that is out of range")
        return func(*args, **kwargs)


def range_checks(device: torch.device) -> contextlib.AbstractContextManager:
    """A context for running a model on private examples."""
    return RangeChecks() if device.type == "cuda" else contextlib.nullcontext()
