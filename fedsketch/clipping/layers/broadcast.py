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


def _spread(recorder: Recorder, weight: Tensor, shape: list[int], axis: int, x: Tensor | None) -> Tensor:
    """`weight`, tapped, with the rank of `shape` and its length along the batch axis."""
    parts, size = recorder.parts(weight), recorder.size
    view = weight.detach().reshape([1] * (len(shape) - weight.dim()) + list(weight.shape))
    view = view.expand([length if i == axis else -1 for i, length in enumerate(shape)])

    def terms(gradient: Tensor) -> Terms:
        return formed_terms(
            parts, gradient if len(gradient) == size else wide(gradient).unflatten(0, (size, -1)).sum(1)
        )

    return recorder.tap(view, x, parts, terms, axis=axis)


def _lacks(weight: Tensor, rank: int, axis: int) -> bool:
    at = axis - (rank - weight.dim())
    return weight.dim() <= rank and (at < 0 or weight.shape[at] == 1)


_NAMES = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "addcmul", "lerp", "where")
_OPERATORS = ("add", "sub", "mul", "truediv", "pow")


@rule(
    *(getattr(owner, name) for name in _NAMES for owner in (torch, Tensor)),
    *(getattr(Tensor, f"{name}_") for name in _NAMES[:4]),
    *(getattr(Tensor, f"__{kind}{name}__") for name in _OPERATORS for kind in ("", "r", "i")),
)
def elementwise(recorder: Recorder, func: Callable, *args: Any, **kwargs: Any) -> Any:
    weights = [x for x in args if recorder.parts(x)]
    others = [x for x in args if isinstance(x, Tensor) and not recorder.parts(x)] if weights else []
    if not others:
        return NotImplemented
    x = max(others, key=lambda other: (other.dim(), other.numel()))
    axis = recorder.batch_axis(x, 0, recorder.parts(weights[0]), second=True)
    if axis is None or not all(_lacks(weight, x.dim(), axis) for weight in weights):
        return NotImplemented
    if x.shape[axis] != recorder.size and not x.requires_grad:  # more likely a constant, such as a mask
        return NotImplemented

    def spread(weight: Tensor) -> Tensor:
        view = _spread(recorder, weight, list(x.shape), axis, x)
        return view if weight.dim() else view.to(torch.result_type(x, weight))  # a scalar does not promote

    return func(*(spread(arg) if recorder.parts(arg) else arg for arg in args), **kwargs)


@rule(Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to, Tensor.repeat, Tensor.tile)
def expand(recorder: Recorder, func: Callable, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not recorder.parts(input):
        return NotImplemented
    out = func(input.detach(), *args, **kwargs)
    axes = [i for i, length in enumerate(out.shape[:2]) if length == recorder.size and _lacks(input, out.dim(), i)]
    axis = recorder.choose_axis(recorder.parts(input), axes)
    if axis is None:
        return NotImplemented
    view = _spread(recorder, input, list(out.shape), axis, None)
    if func in (Tensor.repeat, Tensor.tile):
        return view.repeat([length // max(have, 1) for length, have in zip(out.shape, view.shape, strict=True)])
    return view.expand(out.shape)


@rule(F.prelu, Tensor.prelu)
def prelu(recorder: Recorder, func: Callable, input: Tensor, weight: Tensor) -> Any:
    if input.dim() < 2 or recorder.batch_axis(input, input.dim() - 1, recorder.parts(weight)) is None:
        return NotImplemented
    slopes = _spread(recorder, weight, [len(input), -1], 0, input).to(input.dtype)
    return torch.where(input > 0, input, input * slopes.view(*slopes.shape, *[1] * (input.dim() - 2)))
