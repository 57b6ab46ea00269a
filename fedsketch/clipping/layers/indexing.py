"""Indexing that may move examples about. The order can depend on the data, so no earlier check vouches for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedsketch.clipping.recorder import Recorder, rule


def _note(recorder: Recorder, moved: list[Any], x: Tensor, axis: int, index: Any) -> None:
    """Notes whether `index` takes any row of an activation from its place along what may be the batch axis."""
    if recorder.size == 1 or not isinstance(index, Tensor | list) or axis >= x.dim():
        return
    if not any(isinstance(t, Tensor) and t.requires_grad and not recorder.parts(t) for t in moved):
        return
    length, index = x.shape[axis], torch.as_tensor(index)
    if index.dim() == 0 or (axis > 0 and (length != recorder.size or index.shape != (length,))):
        return
    if index.dtype == torch.bool or len(index) != length:
        recorder.reorderings.append((index, torch.tensor(True)))
    else:
        rows = torch.arange(length, device=index.device).view(-1, *[1] * (index.dim() - 1))
        recorder.reorderings.append((index, (index != rows).any()))


@rule(Tensor.__getitem__, Tensor.__setitem__, Tensor.index_put, Tensor.index_put_, torch.index_put)
def subscript(
    recorder: Recorder, func: Callable, input: Tensor, indices: Any, values: Any = None, accumulate: bool = False
) -> Any:
    first, second = (*indices, None, None)[:2] if isinstance(indices, tuple) else (indices, None)
    moved = [input if values is None else values]
    _note(recorder, moved, input, *((1, second) if isinstance(first, slice) else (0, first)))
    return NotImplemented


_ALONG_A_DIM = ("index_select", "gather", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce")


@rule(
    *(getattr(owner, name) for name in _ALONG_A_DIM for owner in (torch, Tensor)),
    *(getattr(Tensor, f"{name}_") for name in _ALONG_A_DIM[2:]),
)
def along_a_dim(
    recorder: Recorder, func: Callable, input: Tensor, dim: int, index: Tensor, *rest: Any, **named: Any
) -> Any:
    if input.dim() and dim % input.dim() < 2:
        _note(recorder, [input, *rest, *named.values()], input, dim % input.dim(), index)
    return NotImplemented
