"""Units are groups of rows, such as all the visits of one person, that are clipped as one.

A unit's rows are to a term what a sequence's tokens are. So the rows run in an order that puts units of one size side
by side, and the terms of such a run of units are only a reshaping of the terms of their rows.
"""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch.clipping import modes
from fedsketch.clipping.bounds import Bounds
from fedsketch.clipping.passes import Pass
from fedsketch.clipping.terms import Formed, Term
from fedsketch.errors import FedsketchError
from fedsketch.sketch.factored import Part


class UnitOrder:
    """Lines up the units of a batch of `size` rows from the smallest to the largest.

    A unit's place in that line is its rank, and its rows keep their own order. With `shuffle`, units of one size
    stand in a random order.
    """

    def __init__(self, units: Tensor, size: int, shuffle: bool = False) -> None:
        if not isinstance(units, Tensor) or units.dtype != torch.int64 or units.shape != (size,):
            found = (
                f"{units.dtype} of shape {tuple(units.shape)}" if isinstance(units, Tensor) else type(units).__name__
            )
            raise FedsketchError(f"units must be an int64 tensor with a number for each of the rows, not {found}")
        units = units.cpu()
        if ((units < 0) | (units >= size)).any() or not (sizes := torch.bincount(units)).all():
            raise FedsketchError("units must be numbered from 0 with no gaps, as by torch.unique(return_inverse=True)")
        self.count = len(sizes)
        numbers = (torch.randperm if shuffle else torch.arange)(self.count, device="cpu")
        sizes, by_size = sizes[numbers].sort(stable=True)
        self.ranks = torch.empty_like(numbers)  # of each unit, by its number
        self.ranks[numbers[by_size]] = torch.arange(self.count, device="cpu")
        self.rows = self.ranks[units].argsort(stable=True)  # the batch's rows, in line
        self.sizes: list[int] = sizes.tolist()  # by rank
        self.starts: list[int] = [0, *sizes.cumsum(0).tolist()]  # where each rank begins in `rows`, and the last ends

    def whole_within(self, first: int, end: int) -> range:
        """The ranks from `first` on whose rows all lie before place `end` of the line."""
        return range(first, bisect.bisect_right(self.starts, end) - 1)

    def runs(self, ranks: range) -> Iterator[tuple[slice, int]]:
        """For each run of units of one size: its rows, counted from the first row of `ranks`, and that size."""
        first, offset = ranks.start, self.starts[ranks.start]
        while first < ranks.stop:
            stop = bisect.bisect_right(self.sizes, self.sizes[first], first, ranks.stop)
            yield slice(self.starts[first] - offset, self.starts[stop] - offset), self.sizes[first]
            first = stop


@dataclass(frozen=True)
class Gradients:
    """The losses of some rows or units, and their term for each part of the table."""

    losses: Tensor
    terms: Mapping[Part, Term]

    def __getitem__(self, which: slice) -> "Gradients":
        return Gradients(self.losses[which], {part: term.examples(which) for part, term in self.terms.items()})

    def joined(self, rows: int) -> "Gradients":
        """Each `rows` neighbours as one unit. Its loss only tells whether all of theirs are finite."""
        if rows == 1:
            return self
        losses = self.losses.reshape(-1, rows).abs().amax(1)
        return Gradients(losses, {part: term.joined(rows) for part, term in self.terms.items()})

    def as_pass(self) -> Pass:
        return Pass.of(self.losses, self.terms.items())


class UnitSum:
    """The sum so far of one unit whose rows come in several pieces. It is no larger than the table."""

    def __init__(self, table: Tensor) -> None:
        self._table, self._loss = table, table.new_zeros(1)
        self._totals: dict[Part, Tensor] = {}

    def add(self, rows: Gradients) -> None:
        self._loss = self._loss.maximum(rows.losses.abs().amax())
        for part, term in rows.terms.items():
            if part not in self._totals:
                self._totals[part] = self._table.new_zeros(term.cells)
            self._add_term(self._totals[part], term)

    def _add_term(self, total: Tensor, term: Term) -> None:
        term.add_to(total, total.new_ones(term.size))

    def add_clipped(self, bounds: Bounds) -> Tensor:
        """Adds the unit to the table, and returns its norm before clipping."""
        terms = [(part, Formed(total[None])) for part, total in self._totals.items()]
        return modes.add_clipped(Pass.of(self._loss, terms), self._table, bounds, "fused")


class UnitStream:
    """Takes the passes over `order.rows`, which may end anywhere, and adds each unit to `table` once it is complete."""

    def __init__(self, order: UnitOrder, table: Tensor, bounds: Bounds, mode: str) -> None:
        self._order, self._table, self._bounds = order, table, bounds
        self.mode = "fused" if mode == "reweight" else mode  # one backward pass must serve units of every size
        self._norms = [table[:0]]
        self._rank = self._place = 0  # of the next unit to be completed, and of the next row
        self._open = UnitSum(table)

    def add(self, examples: Pass) -> None:
        terms: dict[Part, Term] = {}
        modes.settle(examples, self.mode, terms.__setitem__)
        rows, order, first = Gradients(examples.losses, terms), self._order, self._place
        end = first + len(rows.losses)
        while self._place < end:
            whole = order.whole_within(self._rank, end)
            if whole and self._place == order.starts[self._rank]:
                self._add_whole(rows[self._place - first :], whole)
            else:
                self._add_piece(rows[self._place - first : min(end, order.starts[self._rank + 1]) - first])

    def _add_whole(self, rows: Gradients, ranks: range) -> None:
        for run, size in self._order.runs(ranks):
            units = rows[run].joined(size).as_pass()
            self._norms.append(modes.add_clipped(units, self._table, self._bounds, self.mode))
        self._rank, self._place = ranks.stop, self._order.starts[ranks.stop]

    def _add_piece(self, rows: Gradients) -> None:
        self._open.add(rows)
        self._place += len(rows.losses)
        if self._place == self._order.starts[self._rank + 1]:
            self._norms.append(self._open.add_clipped(self._bounds))
            self._rank, self._open = self._rank + 1, UnitSum(self._table)

    def norms(self) -> Tensor:
        """Each unit's norm before clipping, by its number."""
        return torch.cat(self._norms)[self._order.ranks]
