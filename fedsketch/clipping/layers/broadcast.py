"""Bare parameters that are broadcast over the batch: scales, shifts, class tokens and position tables.

The parameter is given a batch axis, as a view, and autograd's own broadcasting finds each example's gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.parts import Terms, formed_terms
from fedsketch.clipping.recorder import Recorder, rule
from fedsketch.kernels.reference import wide


def spread(recorder: Recorder, weight: Tensor, shape: list[int], axis: int, x: Tensor | None) -> Tensor:
    """`weight`, tapped, with the rank of `shape` and its length along the batch axis."""
    parts, size = recorder.parts(weight), recorder.size
    view = weight.detach().reshape([1] * (len(shape) - weight.dim()) + list(weight.shape))
    view = view.expand([length if i == axis else -1 for i, length in enumerate(shape)])

    def terms(gradient: Tensor) -> Terms:
        return formed_terms(
            parts, gradient if len(gradient) == size else wide(gradient).unflatten(0, (size, -1)).sum(1)
        )

    return recorder.tap(view, x, parts, terms, axis=axis)


def lacks(weight: Tensor, rank: int, axis: int) -> bool:
    """Whether `weight` is broadcast along this axis of a tensor of this rank."""
    at = axis - (rank - weight.dim())
    return weight.dim() <= rank and (at < 0 or weight.shape[at] == 1)


_NAMES = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "addcmul", "lerp", "where", "masked_fill")
_OPERATORS = ("add", "sub", "mul", "truediv", "pow")
_IN_PLACE = {getattr(Tensor, name) for name in (*(f"{x}_" for x in _NAMES[:4]), *(f"__i{x}__" for x in _OPERATORS))}


@rule(
    *(getattr(owner, name) for name in _NAMES for owner in (torch, Tensor)),
    *(getattr(Tensor, f"__{kind}{name}__") for name in _OPERATORS for kind in ("", "r")),
    *_IN_PLACE,
)
def elementwise(recorder: Recorder, func: Callable, *args: Any, **kwargs: Any) -> Any:
    weights = [x for x in args if recorder.parts(x)]
    others = [x for x in args if isinstance(x, Tensor) and not recorder.parts(x)] if weights else []
    if not others:
        return NotImplemented
    x = max(others, key=lambda other: (other.dim(), other.numel()))
    if not x.numel() or not x.dim() or (func in _IN_PLACE and recorder.parts(args[0])):
        return NotImplemented
    free = [axis for axis in range(x.dim()) if all(lacks(weight, x.dim(), axis) for weight in weights)]
    first = [axis for axis in free if axis < 2]
    axis = recorder.choose_axis(x, recorder.parts(weights[0]), free, first, [0] if 0 in free else [])
    if axis is None:
        return NotImplemented

    def tapped(weight: Tensor) -> Tensor:
        view = spread(recorder, weight, list(x.shape), axis, x)
        return view if weight.dim() else view.to(torch.result_type(x, weight))  # a scalar does not promote

    return func(*(tapped(arg) if recorder.parts(arg) else arg for arg in args), **kwargs)


@rule(Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to, Tensor.repeat, Tensor.tile)
def expand(recorder: Recorder, func: Callable, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not recorder.parts(input):
        return NotImplemented
    out = func(input.detach(), *args, **kwargs)
    if not out.numel() or not out.dim():
        return NotImplemented
    # Copies are counted on axes of their own, since `repeat` may lay them along one that the weight has.
    have = [1] * (out.dim() - input.dim()) + list(input.shape)
    copies = torch.empty([length // own for length, own in zip(out.shape, have, strict=True)], device="meta")
    first = range(min(2, out.dim()))
    axis = recorder.choose_axis(copies, recorder.parts(input), first, first, [0])
    if axis is None:
        return NotImplemented
    each = spread(recorder, input, [copies.shape[axis], *have], 0, None)
    view = each.movedim(0, axis).flatten(axis, axis + 1)
    if func in (Tensor.repeat, Tensor.tile):
        return view.repeat([length // own for length, own in zip(out.shape, view.shape, strict=True)])
    return view.expand(out.shape)


@rule(F.prelu, Tensor.prelu)
def prelu(recorder: Recorder, func: Callable, input: Tensor, weight: Tensor) -> Any:
    if input.dim() < 2 or recorder.batch_axis(input, input.dim() - 1, recorder.parts(weight)) is None:
        return NotImplemented
    slopes = spread(recorder, weight, [len(input), -1], 0, input).to(input.dtype)
    return torch.where(input > 0, input, input * slopes.view(*slopes.shape, *[1] * (input.dim() - 2)))
