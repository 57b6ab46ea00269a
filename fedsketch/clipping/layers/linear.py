"""Linear layers on inputs of any rank, and products with a weight on the right, as in GPT-2's Conv1D."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.parts import Derived, Terms, formed_terms
from fedsketch.clipping.recorder import Recorder, as_multiplied, rule
from fedsketch.clipping.terms import Outer
from fedsketch.kernels.reference import wide
from fedsketch.sketch.factored import Part


def by_example(x: Tensor, size: int) -> Tensor:
    """(examples, positions, channels)"""
    return x.reshape(size, -1, x.shape[-1])


def linear_terms(
    weights: list[Part], biases: list[Part], g: Tensor, inputs: list[Tensor], transposed: bool = False
) -> Terms:
    """`g` is by example, and `inputs` holds the layer's input as each of `weights` folds it."""
    for part, folded in zip(weights, inputs, strict=True):
        a = by_example(folded, len(g))
        factors = (a, part.fold(g, 1, -1), None) if transposed else (part.before_hash(g, -1), a, part.hashes[0])
        yield part, Outer(*factors)
    if biases:
        yield from formed_terms(biases, g[:, 0] if g.shape[1] == 1 else wide(g).sum(1))


def project(
    recorder: Recorder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool = False,
    rows: slice | None = None,
) -> Any:
    """x weight^T + bias. A `transposed` weight is stored as (inputs, outputs); `rows` picks some outputs."""
    weights, biases, size = recorder.parts(weight), recorder.parts(bias), recorder.size
    if weights and weight.dim() == 1 and bias is None:
        with recorder:
            return F.linear(x, weight[None]).squeeze(-1)
    if weight.dim() != 2 or (bias is not None and bias.shape != (weight.shape[transposed],)):
        return NotImplemented
    if weights and isinstance(weights[0], Derived) and weights[0].transpose_of is not None:
        return project(recorder, x, weights[0].transpose_of, bias, not transposed, rows)
    axis = recorder.batch_axis(x, 1, weights + biases, second=True)
    if axis is None or any(part.block.groups != 1 for part in weights):
        return NotImplemented
    matrix, shift = recorder.constant(weight).T if transposed else recorder.constant(weight), recorder.constant(bias)
    margins = (rows.start, len(matrix) - rows.stop) if rows else None
    if rows:
        matrix, shift = matrix[rows], None if shift is None else shift[rows]

    def terms(gradient: Tensor, *inputs: Tensor) -> Terms:
        g = by_example(gradient, size)
        return linear_terms(weights, biases, F.pad(g, margins) if margins else g, list(inputs), transposed)

    x = as_multiplied(x)
    inputs = [part.fold(x, 0 if transposed else 1, -1) for part in weights]
    return recorder.tap(F.linear(x, matrix, shift), x, weights + biases, terms, *inputs, axis=axis)


@rule(F.linear)
def linear(recorder: Recorder, func: Callable, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return project(recorder, input, weight, bias)


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
def matmul(recorder: Recorder, func: Callable, *args: Tensor, **kwargs: Any) -> Any:
    return (
        project(recorder, args[0], args[1], None, transposed=True) if len(args) == 2 and not kwargs else NotImplemented
    )


@rule(torch.addmm, Tensor.addmm)
def addmm(recorder: Recorder, func: Callable, *args: Tensor, **kwargs: Any) -> Any:
    return (
        project(recorder, args[1], args[2], args[0], transposed=True)
        if len(args) == 3 and not kwargs
        else NotImplemented
    )
