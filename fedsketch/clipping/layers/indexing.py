"""Indexing that moves examples about. The order may depend on the data, so no earlier check can vouch for it."""

from typing import Any

import torch
from torch import Tensor

from fedsketch.clipping.recorder import Recorder, Unbatchable, rule


def _require_order(recorder: Recorder, moved: Any, length: int, index: Any) -> None:
    """Gives up unless `index`, applied to the first axis of an activation, leaves every row in its place."""
    if recorder.size == 1 or not (isinstance(moved, Tensor) and moved.requires_grad) or recorder.parts(moved):
        return
    if isinstance(index, Tensor | list):
        index = torch.as_tensor(index)
        if index.dim() == 0:
            return
        rows = torch.arange(length, device=index.device).view(-1, *[1] * (index.dim() - 1))
        if index.dtype == torch.bool or len(index) != length or not bool((index == rows).all()):
            raise Unbatchable("the model selects or reorders along the first axis")


@rule(Tensor.__getitem__, Tensor.__setitem__, Tensor.index_put, Tensor.index_put_, torch.index_put)
def subscript(recorder: Recorder, x: Tensor, indices: Any, values: Any = None, accumulate: bool = False) -> Any:
    first = indices[0] if isinstance(indices, tuple) and indices else indices
    if isinstance(first, Tensor | list) and x.dim():
        _require_order(recorder, x if values is None else values, len(x), first)
    return NotImplemented


_ALONG_A_DIM = (
    "index_select",
    "gather",
    "index_add",
    "index_copy",
    "scatter",
    "scatter_add",
    "scatter_reduce",
)


@rule(
    *(getattr(owner, name) for name in _ALONG_A_DIM for owner in (torch, Tensor)),
    *(getattr(Tensor, f"{name}_") for name in _ALONG_A_DIM[2:]),
)
def along_a_dim(recorder: Recorder, input: Tensor, dim: int, index: Tensor, *rest: Any, **named: Any) -> Any:
    if input.dim() and dim % input.dim() == 0:
        for moved in (input, *rest, *named.values()):
            _require_order(recorder, moved, len(input), index)
    return NotImplemented
