"""Terms: what one use of a parameter adds to each example's table, in the cheapest form to hand.

A term can form its tables, measure them, and add their scaled sum to a total. The last two often cost
less than the first.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fedsketch.kernels import RotatedHash, fused
from fedsketch.kernels.fused.reference import cleaned, folded
from fedsketch.kernels.reference import wide

_TILE = 1 << 21  # values formed at a time on the CPU only to be measured: they stay in cache
_GPU_TILE = 1 << 27


class Term(ABC):
    size: int  # examples
    cells: int
    held: int  # values kept for each example
    ghost_cost: float = math.inf  # the arithmetic of a norm from the factors, over that of forming

    @abstractmethod
    def formed(self) -> "Formed": ...

    @abstractmethod
    def examples(self, which: slice) -> "Term": ...

    @abstractmethod
    def joined(self, count: int) -> "Term":
        """The term whose examples are the sums of each `count` neighbours in this one."""

    @abstractmethod
    def squares(self) -> Tensor:
        """Each example's squared norm, never less than the truth by more than rounding."""

    @abstractmethod
    def add_to(self, total: Tensor, scale: Tensor) -> None:
        """total += sum over examples of scale times table. A scale of zero adds zero, even to NaN."""


class Product(Term):
    """A term that is a product of two factors."""

    device: torch.device

    def squares_by_tiles(self, values_each: int) -> Tensor:
        """Forms a few examples at a time. The allocator hands the same buffer back for each tile."""
        step = max(1, (_TILE if self.device.type == "cpu" else _GPU_TILE) // max(values_each, 1))
        return torch.cat([self.examples(slice(i, i + step)).formed().squares() for i in range(0, self.size, step)])


def squares_of(values: Tensor) -> Tensor:
    """Each row's squared norm. Torch's CPU norm sums in sequence and loses digits, so long rows go in pieces."""
    piece = 4096
    if values.shape[1] <= piece or values.device.type != "cpu":
        return torch.linalg.vector_norm(values, dim=1).square()
    whole = values.shape[1] // piece * piece
    squares = torch.linalg.vector_norm(values[:, :whole].unflatten(1, (-1, piece)), dim=2).square().sum(1)
    return squares if whole == values.shape[1] else squares + squares_of(values[:, whole:])


def rounding_slack(magnitude: Tensor) -> Tensor:
    """What to add to a squared norm that was found from products whose norms sum to `magnitude`.

    If the products cancel, the result is a difference of large numbers, and rounding could make an
    example look smaller than it is.
    """
    return 4 * torch.finfo(magnitude.dtype).eps * magnitude.square()


def _as_positions(x: Tensor, count: int) -> Tensor:
    """(examples, positions, ...) -> (examples / count, count * positions, ...)"""
    return x.unflatten(0, (-1, count)).flatten(1, 2)


class Formed(Term):
    def __init__(self, values: Tensor, squares: Tensor | None = None) -> None:
        self.values, self.known_squares = wide(values).reshape(len(values), values[0].numel()), squares
        self.size, self.cells = self.values.shape
        self.held = self.cells

    def formed(self) -> "Formed":
        return self

    def examples(self, which: slice) -> "Formed":
        return Formed(self.values[which], None if self.known_squares is None else self.known_squares[which])

    def joined(self, count: int) -> "Formed":
        """Adds halves value by value, so that `count` alone decides how a sum rounds, as it may not in `sum`."""
        values = self.values.unflatten(0, (-1, count))
        while (half := values.shape[1] // 2) > 0:
            values, odd = values[:, :half] + values[:, half : 2 * half], values[:, 2 * half :]
            values[:, : odd.shape[1]] += odd
        return Formed(values)

    def squares(self) -> Tensor:
        return squares_of(self.values) if self.known_squares is None else self.known_squares

    def add_to(self, total: Tensor, scale: Tensor) -> None:
        fused.backend(total).add_scaled(total, self.values, scale)


class Outer(Product):
    """sum_t fold(left[b, t]) right[b, t]^T, for factors of shape (examples, positions, channels).

    `left` is folded only when needed, since the kernel that forms the tables can fold as it reads.
    """

    def __init__(self, left: Tensor, right: Tensor, hash: RotatedHash | None = None) -> None:
        self._left, self._hash, self.right, self.device = left, hash, right, left.device
        self.size, self.positions, self.width = right.shape
        self.height = left.shape[2] if hash is None else hash.columns
        self.cells, self.held = self.height * self.width, self.positions * (self.height + self.width)
        self.ghost_cost = self.held / max(self.cells, 1)

    @property
    def left(self) -> Tensor:
        if self._hash is not None:
            self._left, self._hash = folded(self._left, self._hash, 2), None
        return self._left

    def fold_now(self) -> None:
        """Lets go of the unfolded factor."""
        self._left = self.left

    def examples(self, which: slice) -> "Outer":
        return Outer(self._left[which], self.right[which], self._hash)

    def joined(self, count: int) -> "Outer":
        return Outer(_as_positions(self._left, count), _as_positions(self.right, count), self._hash)

    def formed(self) -> Formed:
        if self.positions == 1:
            return Formed(wide(self.left).mT * self.right)
        return Formed(*fused.backend(self.right).outer_products(self._left, self._hash, self.right))

    def squares(self, right_gram: Tensor | None = None) -> Tensor:
        if self.positions > 1 and self.ghost_cost >= 1:
            return self.squares_by_tiles(self.cells)
        lefts, rights = gram(self.left), gram(self.right) if right_gram is None else right_gram
        left_squares, right_squares = lefts.diagonal(0, 1, 2), rights.diagonal(0, 1, 2)
        # One factor's squares can underflow while its product with the other is large.
        slack = (left_squares + right_squares).sum(1) * (torch.finfo(lefts.dtype).tiny * self.held)
        if self.positions > 1:
            slack += rounding_slack((left_squares * right_squares).sqrt_().sum(1))
        return lefts.mul_(rights).sum((1, 2)).clamp_(min=0).add_(slack)

    def add_to(self, total: Tensor, scale: Tensor) -> None:
        left, right = self.scaled(scale)
        total.view(self.height, self.width).addmm_(left.flatten(0, 1).T, right.flatten(0, 1))

    def scaled(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The factors, with the scale on the narrower one."""
        left, right = (cleaned(factor, scale).to(scale.dtype) for factor in (self.left, self.right))
        scale = scale[:, None, None]
        return (left * scale, right) if self.height <= self.width else (left, right * scale)


def gram(x: Tensor) -> Tensor:
    """x x^T for each example. On the CPU a large one is built from its upper blocks, which saves a third."""
    x, positions = wide(x), x.shape[1]
    if positions == 1:
        return squares_of(x[:, 0])[:, None, None]
    if x.device.type != "cpu" or positions < 192:
        return x @ x.mT
    out, step = x.new_empty(len(x), positions, positions), 16 * math.ceil(positions / 64)
    for start in range(0, positions, step):
        block = x[:, start : start + step] @ x[:, start:].mT
        out[:, start : start + step, start:] = block
        out[:, start + step :, start : start + step] = block[:, :, step:].mT
    return out


class Lookup(Term):
    """An embedding's gradient: rows[b, t] lands on line ids[b, t], or on its signed bucket."""

    ghost_cost = 0.0

    def __init__(self, ids: Tensor, rows: Tensor, height: int, hash: RotatedHash | None) -> None:
        self._ids, self._rows, self._hash = ids.long(), wide(rows), hash
        self.size, self.positions, self.width = rows.shape
        self.height, self.cells, self.held = height, height * self.width, self.positions * self.width

    def examples(self, which: slice) -> "Lookup":
        return Lookup(self._ids[which], self._rows[which], self.height, self._hash)

    def joined(self, count: int) -> "Lookup":
        return Lookup(_as_positions(self._ids, count), _as_positions(self._rows, count), self.height, self._hash)

    def placed(self) -> tuple[Tensor, Tensor]:
        """The line of the table that each row lands on, and the rows with their signs."""
        if self._hash is not None:
            self._ids, signs = self._hash.locate(0, self._ids)
            self._rows, self._hash = self._rows * signs[..., None], None
        return self._ids, self._rows

    def formed(self) -> Formed:
        return Formed(fused.backend(self._rows).scatter_rows(self._ids, self._hash, self._rows, self.height))

    def squares(self) -> Tensor:
        """Rows that land on one line are first summed, in a table with a line for each position."""
        ids, rows = self.placed()
        slots = torch.searchsorted(ids.sort(1).values.contiguous(), ids.contiguous())
        squares = squares_of(fused.backend(rows).scatter_rows(slots, None, rows, self.positions))
        return squares + rounding_slack(squares_of(rows.flatten(1)).sqrt_())

    def add_to(self, total: Tensor, scale: Tensor) -> None:
        ids, rows = self.placed()
        rows = cleaned(rows, scale) * scale[:, None, None]
        total.view(self.height, self.width).index_add_(0, ids.flatten(), rows.flatten(0, 1))
