"""Products of tensors as einsum equations, with a letter for every axis."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Equation(NamedTuple):
    inputs: list[str]
    output: str

    def unused(self) -> str:
        return "".join(x for x in string.ascii_letters if x not in "".join(self.inputs))


def of_einsum(args: Sequence[Any]) -> tuple[Equation, list[Tensor]] | None:
    """For the arguments of `torch.einsum`; None if they are in another form, or if torch will refuse them."""
    text, *operands = args
    operands = list(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(text, str):
        return None
    left, arrow, output = text.replace(" ", "").partition("->")
    inputs = left.split(",")
    if len(inputs) != len(operands):
        return None
    hidden = [x.dim() - len(letters.replace("...", "")) for letters, x in zip(inputs, operands, strict=True)]
    dots = Equation(inputs, "").unused()[: max(0, *hidden)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    inputs = [letters.replace("...", dots[len(dots) - n :]) for letters, n in zip(inputs, hidden, strict=True)]
    if any(len(letters) != x.dim() for letters, x in zip(inputs, operands, strict=True)):
        return None
    return Equation(inputs, output.replace("...", dots)), operands


def of_matmul(left: int, right: int) -> Equation:
    """For operands of these ranks."""
    stacked = string.ascii_uppercase[: max(left, right, 2) - 2]
    rows, columns = "i" * (left > 1), "k" * (right > 1)
    return Equation([f"{stacked}{rows}j"[-left:], f"{stacked}j{columns}"[-right:]], stacked + rows + columns)


def of_tensordot(left: int, right: int, dims: Any) -> Equation:
    """For operands of these ranks."""
    dims = dims if not isinstance(dims, Tensor) else int(dims) if dims.numel() == 1 else dims.tolist()
    pairs = zip(*((range(left - dims, left), range(dims)) if isinstance(dims, int) else dims), strict=True)
    first, second = string.ascii_lowercase[:left], list(string.ascii_uppercase[:right])
    for i, j in pairs:
        second[j] = first[i]
    free = [x for x in first if x not in second] + [x for x in second if x not in first]
    return Equation([first, "".join(second)], "".join(free))
