"""Linear layers on inputs of any rank, and products with a weight on the right, as in GPT-2's Conv1D."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.layers.einsum import matrix_product
from fedsketch.clipping.parts import Terms, formed_terms
from fedsketch.clipping.recorder import Recorder, as_multiplied, rule
from fedsketch.clipping.terms import Outer
from fedsketch.kernels.reference import wide
from fedsketch.sketch.factored import Part, fold_each


def by_example(x: Tensor, size: int) -> Tensor:
    """(examples, positions, channels)"""
    return x.reshape(size, -1, x.shape[-1])


def linear_terms(
    weights: list[Part], biases: list[Part], g: Tensor, inputs: list[Tensor], transposed: bool = False
) -> Terms:
    """`g` is by example, and `inputs` holds the layer's input as each of `weights` folds it."""
    if len(weights) == 1 and not transposed:  # the kernel that forms its tables can fold as it reads
        yield weights[0], Outer(weights[0].before_hash(g, -1), by_example(inputs[0], len(g)), weights[0].hashes[0])
    else:
        for part, folded, own in zip(weights, inputs, fold_each(weights, g, int(transposed)), strict=True):
            a = by_example(folded, len(g))
            yield part, Outer(a, own) if transposed else Outer(own, a)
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
    if (swapped := recorder.weights.transpose_of(weight)) is not None:
        return project(recorder, x, swapped, bias, not transposed, rows)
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
    inputs = recorder.folded(weights, x, 0 if transposed else 1, -1)
    return recorder.tap(recorder.functional.linear(x, matrix, shift), x, weights + biases, terms, *inputs, axis=axis)


@rule(F.linear)
def linear(recorder: Recorder, func: Callable, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return project(recorder, input, weight, bias)


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm, torch.bmm, Tensor.bmm)
def matmul(recorder: Recorder, func: Callable, *args: Tensor, **kwargs: Any) -> Any:
    if len(args) != 2 or kwargs or not any(map(recorder.parts, args)):
        return NotImplemented
    out = project(recorder, args[0], args[1], None, transposed=True)
    return matrix_product(recorder, func, *args) if out is NotImplemented else out


@rule(torch.addmm, Tensor.addmm)
def addmm(recorder: Recorder, func: Callable, *args: Tensor, **kwargs: Any) -> Any:
    return (
        project(recorder, args[1], args[2], args[0], transposed=True)
        if len(args) == 3 and not kwargs
        else NotImplemented
    )
