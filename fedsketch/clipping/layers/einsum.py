"""Any product with weights among its factors: `einsum`, `tensordot`, `bilinear`, and `matmul` where it is not linear.

A weight's gradient is the product of the other factors and the output's gradient. An axis of the weight that only one
of those has is folded there, before they are multiplied.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping import equations
from fedsketch.clipping.equations import Equation
from fedsketch.clipping.parts import Terms
from fedsketch.clipping.recorder import Recorder, as_multiplied, rule
from fedsketch.clipping.terms import Formed, Outer, Term
from fedsketch.kernels.reference import wide
from fedsketch.sketch.factored import Part

Factor = tuple[str, Tensor]  # with a letter for each axis
_BROADCAST = "1"  # in place of the letter of an axis of length one that others have longer


def _as_outer(letters: str, factors: Sequence[Factor], example: str) -> Outer | None:
    """If one of two factors has the weight's first axes, the other has the rest, and they share all else."""
    if len(factors) != 2 or not letters:
        return None
    first, second = factors if letters[0] in factors[0][0] else factors[::-1]
    own = ["".join(x for x in letters if x in has) for has, _ in (first, second)]
    positions = [x for x in first[0] if x not in letters + example]
    if "".join(own) != letters or {*positions, example} != set(second[0]) - set(letters):
        return None

    def matrix(has: str, x: Tensor, channels: str) -> Tensor:
        width = math.prod(x.shape[has.index(letter)] for letter in channels)
        return x.permute([has.index(letter) for letter in (example, *positions, *channels)]).reshape(len(x), -1, width)

    return Outer(matrix(*first, own[0]), matrix(*second, own[1]))


def _term(part: Part, letters: str, factors: Sequence[Factor], example: str) -> Term:
    factors, later = list(factors), []
    for axis, letter in enumerate(letters[:2]):
        holders = [i for i, (has, _) in enumerate(factors) if letter in has]
        if len(holders) == 1:
            has, x = factors[holders[0]]
            factors[holders[0]] = has, part.fold(x, axis, has.index(letter))
        else:
            later.append(axis)
    present = letters.replace(_BROADCAST, "")
    if not later and (outer := _as_outer(present, factors, example)):
        return outer
    tables = torch.einsum(f"{','.join(has for has, _ in factors)}->{example}{present}", *(wide(x) for _, x in factors))
    for axis in (axis for axis, letter in enumerate(letters) if letter == _BROADCAST):
        tables = tables.unsqueeze(axis + 1)
    for axis in later:
        tables = part.fold(tables, axis, axis + 1)
    return Formed(tables)


def _spelled(equation: Equation, operands: Sequence[Tensor]) -> list[str]:
    """Each operand's letters, with the axes along which it is broadcast marked."""
    pairs = [list(zip(letters, x.shape, strict=True)) for letters, x in zip(equation.inputs, operands, strict=True)]
    long = {letter for each in pairs for letter, length in each if length > 1}
    return ["".join(_BROADCAST if n == 1 and letter in long else letter for letter, n in each) for each in pairs]


def _squeezed(letters: str, x: Tensor) -> Factor:
    return letters.replace(_BROADCAST, ""), x.squeeze([i for i, letter in enumerate(letters) if letter == _BROADCAST])


def product(recorder: Recorder, equation: Equation, operands: Sequence[Tensor], run: Callable[..., Tensor]) -> Any:
    """`run(*operands)` computes what `equation` says."""
    parts, size = [recorder.parts(x) for x in operands], recorder.size
    every, inputs = [part for each in parts for part in each], [i for i, each in enumerate(parts) if not each]
    if not every or not inputs or any(part.block.groups != 1 for part in every):
        return NotImplemented
    if any(len(set(letters)) < len(letters) for letters in equation.inputs):  # a diagonal
        return NotImplemented
    spelled, output, example = _spelled(equation, operands), equation.output, equation.unused()[0]
    of_weights = {x for letters, each in zip(spelled, parts, strict=True) if each for x in letters} - {_BROADCAST}
    summed_alone = any("".join([*spelled, output]).count(x) == 1 for x in of_weights)
    if summed_alone or not all(x.numel() and x.is_floating_point() for x in operands):
        return NotImplemented

    def free_axes(i: int) -> list[int]:
        return [axis for axis, letter in enumerate(spelled[i]) if letter in output and letter not in of_weights]

    main = max(inputs, key=lambda i: (bool(free_axes(i)), operands[i].requires_grad, operands[i].numel()))
    free = free_axes(main)
    axis = recorder.choose_axis(operands[main], every, free, free, free[:1])
    if axis is None:
        return NotImplemented
    row = spelled[main][axis]
    batched = [i for i in inputs if row in spelled[i]]
    shared = {i: _squeezed(spelled[i], x.detach()) for i, x in enumerate(operands) if i not in batched}
    saved = [_squeezed(spelled[i], as_multiplied(operands[i])) for i in batched]
    lettered = [example + row + has.replace(row, "") for has in (output, *(has for has, _ in saved))]

    def terms(*tensors: Tensor) -> Terms:
        factors = [(has, x.unflatten(0, (size, -1))) for has, x in zip(lettered, tensors, strict=True)]
        for i, each in enumerate(parts):
            others = [*factors, *(factor for j, factor in shared.items() if j != i)]
            yield from ((part, _term(part, spelled[i], others, example)) for part in each)

    out = run(*map(recorder.constant, operands)).movedim(output.index(row), 0)
    rows_first = (x.movedim(has.index(row), 0) for has, x in saved)
    return recorder.tap(out, operands[main].movedim(axis, 0), every, terms, *rows_first).movedim(0, output.index(row))


def matrix_product(recorder: Recorder, func: Callable, left: Tensor, right: Tensor) -> Any:
    if not left.dim() or not right.dim():
        return NotImplemented
    return product(recorder, equations.of_matmul(left.dim(), right.dim()), [left, right], func)


@rule(torch.einsum)
def einsum(recorder: Recorder, func: Callable, *args: Any) -> Any:
    parsed = equations.of_einsum(args)
    return product(recorder, *parsed, lambda *operands: func(args[0], *operands)) if parsed else NotImplemented


@rule(torch.tensordot)
def tensordot(recorder: Recorder, func: Callable, a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Any:
    return product(recorder, equations.of_tensordot(a.dim(), b.dim(), dims), [a, b], lambda *pair: func(*pair, dims))


@rule(F.bilinear)
def bilinear(
    recorder: Recorder, func: Callable, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    parsed = equations.of_einsum(["...i,...j,oij->...o", input1, input2, weight])
    if not parsed or not (recorder.parts(weight) or recorder.parts(bias)):
        return NotImplemented
    out = product(recorder, *parsed, func) if recorder.parts(weight) else func(input1, input2, weight)
    if out is NotImplemented or bias is None:
        return out
    with recorder:
        return out + bias.to(out.dtype)
