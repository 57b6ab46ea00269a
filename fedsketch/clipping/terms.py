"""Terms: what one use of a parameter adds to each example's table, in the cheapest form to hand."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

# A ghost norm is a difference of large numbers when a term's products cancel. This share of their
# squares is added to it, so that rounding cannot make an example look smaller than it is.
GHOST_SLACK = 2.0**-21


def wide(x: Tensor) -> Tensor:
    """Norms and sums are at least float32, whatever precision the model runs in."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def without(x: Tensor, dropped: Tensor) -> Tensor:
    """Zeroes the dropped examples. Scaling by zero would leave their NaNs."""
    return x.masked_fill(dropped.view(-1, *[1] * (x.dim() - 1)), 0)


class Term(ABC):
    cells: int

    @abstractmethod
    def formed(self) -> Tensor:
        """(examples, cells)"""

    @abstractmethod
    def squares(self) -> Tensor:
        """Each example's squared norm."""

    @abstractmethod
    def add_to(self, total: Tensor, scale: Tensor) -> None:
        """Adds the sum over examples, each times its scale, to `total`, of shape (cells,)."""

    @abstractmethod
    def drop(self, dropped: Tensor) -> None:
        """Zeroes the examples that the mask marks."""

    @abstractmethod
    def held(self) -> int:
        """How many values it keeps for each example."""

    def prefers_forming(self) -> bool:
        return self.cells <= self.held()


class Formed(Term):
    def __init__(self, values: Tensor) -> None:
        self.values = wide(values).reshape(len(values), -1)
        self.cells = self.values.shape[1]

    def formed(self) -> Tensor:
        return self.values

    def squares(self) -> Tensor:
        return squares_of(self.values)

    def add_to(self, total: Tensor, scale: Tensor) -> None:
        total.addmv_(self.values.T.to(total.dtype), scale)

    def drop(self, dropped: Tensor) -> None:
        self.values = without(self.values, dropped)

    def held(self) -> int:
        return self.cells


class Outer(Term):
    """sum_t left[b, t] right[b, t]^T, for factors of shape (examples, positions, channels)."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        dtype = torch.promote_types(wide(left[:0]).dtype, right.dtype)
        self.left, self.right = left.to(dtype), right.to(dtype)
        self.cells = left.shape[2] * right.shape[2]

    def formed(self) -> Tensor:
        return (self.left.mT @ self.right).flatten(1)

    def squares(self) -> Tensor:
        _, positions, width = self.left.shape
        if positions == 1:
            return squares_of(self.left[:, 0]) * squares_of(self.right[:, 0])
        if positions * (width + self.right.shape[2]) >= self.cells:
            return squares_of(self.formed())
        products = (self.left @ self.left.mT).mul_(self.right @ self.right.mT)
        return products.sum((1, 2)).clamp_(min=0) + GHOST_SLACK * products.diagonal(0, 1, 2).sum(1)

    def add_to(self, total: Tensor, scale: Tensor) -> None:
        left, right = self.left.to(total.dtype), self.right.to(total.dtype)
        if left.shape[2] <= right.shape[2]:
            left = left * scale[:, None, None]
        else:
            right = right * scale[:, None, None]
        total.view(left.shape[2], -1).addmm_(left.flatten(0, 1).T, right.flatten(0, 1))

    def drop(self, dropped: Tensor) -> None:
        self.left, self.right = without(self.left, dropped), without(self.right, dropped)

    def held(self) -> int:
        return self.left.shape[1] * (self.left.shape[2] + self.right.shape[2])


def squares_of(values: Tensor) -> Tensor:
    """Each row's squared norm. Torch's CPU norm sums in sequence and loses digits, so long rows go in pieces."""
    piece = 4096
    if values.shape[1] <= piece or values.device.type != "cpu":
        return torch.linalg.vector_norm(values, dim=1).square()
    whole = values.shape[1] // piece * piece
    pieces = torch.linalg.vector_norm(values[:, :whole].unflatten(1, (-1, piece)), dim=2)
    return pieces.square().sum(1) + squares_of(values[:, whole:])


def merged(terms: Sequence[Term]) -> Term:
    """The sum of the uses of one parameter. Its norm is not the sum of theirs."""
    if len(terms) == 1:
        return terms[0]
    outers = [term for term in terms if isinstance(term, Outer)]
    if len(outers) == len(terms):
        return Outer(torch.cat([t.left for t in outers], 1), torch.cat([t.right for t in outers], 1))
    return Formed(sum((term.formed() for term in terms[1:]), terms[0].formed()))
