"""Indexing that may move examples about. The order can depend on the data, so no earlier check vouches for it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsketch.clipping.layers.embedding import embedding
from fedsketch.clipping.recorder import Recorder, rule


def _any_activation(recorder: Recorder, values: Sequence[Any]) -> bool:
    return recorder.size > 1 and any(
        isinstance(x, Tensor) and x.requires_grad and not recorder.parts(x) for x in values
    )


def _note_selection(recorder: Recorder, moved: Sequence[Any]) -> None:
    """The data decide how many rows an example has."""
    recorder.ragged = recorder.size > 1
    if _any_activation(recorder, moved):
        recorder.reorderings.append((torch.empty(0), torch.tensor(True)))


def _note_index(recorder: Recorder, moved: Sequence[Any], x: Tensor, axis: int, index: Any) -> None:
    """Notes whether `index` takes any row from its place along what may be the batch axis."""
    if not isinstance(index, Tensor | list | np.ndarray) or axis >= x.dim():
        return
    length, index = x.shape[axis], torch.as_tensor(index)
    if index.dim() == 0 or (axis > 0 and (length != recorder.size or index.shape != (length,))):
        return
    if index.dtype == torch.bool or (len(index) != length and _any_activation(recorder, moved)):
        _note_selection(recorder, moved)
    elif _any_activation(recorder, moved):
        rows = torch.arange(length, device=index.device).view(-1, *[1] * (index.dim() - 1))
        recorder.reorderings.append((index, (index != rows).any()))


@rule(Tensor.__getitem__, Tensor.__setitem__, Tensor.index_put, Tensor.index_put_, torch.index_put)
def subscript(
    recorder: Recorder, func: Callable, input: Tensor, indices: Any, values: Any = None, accumulate: bool = False
) -> Any:
    looks_up = values is None and isinstance(indices, Tensor) and indices.dtype == torch.int64 and input.dim() == 2
    if looks_up and recorder.parts(input):
        return embedding(recorder, func, (indices % len(input)).to(input.device), input)
    first, second = (*indices, None, None)[:2] if isinstance(indices, tuple) else (indices, None)
    moved = [input if values is None else values]
    _note_index(recorder, moved, input, *((1, second) if isinstance(first, slice) else (0, first)))
    return NotImplemented


def _functions(*names: str) -> list[Callable]:
    forms = [getattr(owner, name + suffix, None) for name in names for owner in (torch, Tensor) for suffix in ("", "_")]
    return [form for form in forms if form is not None]


@rule(*_functions("index_select", "gather", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"))
def along_a_dim(
    recorder: Recorder,
    func: Callable,
    input: Tensor,
    dim: int | None = None,
    index: Any = None,
    *rest: Any,
    **named: Any,
) -> Any:
    axis = (named.get("axis", 0) if dim is None else dim) % max(input.dim(), 1)
    if axis < 2:
        _note_index(recorder, [input, *rest, *named.values()], input, axis, index)
    return NotImplemented


@rule(*_functions("take_along_dim"))
def take_along_dim(
    recorder: Recorder, func: Callable, input: Tensor, indices: Tensor, dim: int | None = None, **named: Any
) -> Any:
    return along_a_dim(recorder, func, input, dim, indices, **named)


@rule(*_functions("masked_select", "masked_scatter", "nonzero"))
def by_mask(recorder: Recorder, func: Callable, *args: Any, **named: Any) -> Any:
    _note_selection(recorder, [*args, *named.values()])
    return NotImplemented
