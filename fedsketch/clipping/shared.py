"""A parameter with several uses. The norm of their sum is not the sum of their norms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsketch.clipping.slabs import Slabs
from fedsketch.clipping.terms import Formed, Lookup, Outer, Term, rounding_slack
from fedsketch.kernels.reference import wide


class TiedEmbedding(Term):
    """An embedding that is also a linear layer's weight, measured without forming either."""

    def __init__(self, lookup: Lookup, outer: Outer) -> None:
        self._lookup, self._outer = lookup, outer
        self.size, self.cells, self.held = outer.size, outer.cells, lookup.held + outer.held

    def examples(self, which: slice) -> "TiedEmbedding":
        return TiedEmbedding(self._lookup.examples(which), self._outer.examples(which))

    def joined(self, count: int) -> "TiedEmbedding":
        return TiedEmbedding(self._lookup.joined(count), self._outer.joined(count))

    def formed(self) -> Formed:
        return Formed(self._lookup.formed().values + self._outer.formed().values)

    def squares(self) -> Tensor:
        (ids, rows), outer = self._lookup.placed(), self._outer
        left = wide(outer.left.gather(2, ids[:, None].expand(-1, outer.positions, -1)))
        shared = (left * (wide(outer.right) @ rows.mT)).sum((1, 2))
        first, second = self._lookup.squares(), outer.squares()
        return (first + second + 2 * shared).clamp_(min=0) + rounding_slack(first.sqrt() + second.sqrt())

    def add_to(self, total: Tensor, scale: Tensor) -> None:
        self._lookup.add_to(total, scale)
        self._outer.add_to(total, scale)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), 1)


def merged(terms: Sequence[Term]) -> Term:
    if len(terms) == 1:
        return terms[0]
    stacks = [t for t in terms if isinstance(t, Slabs)]
    if len(stacks) == len(terms):
        lines = dict.fromkeys(line for t in stacks for line in t.lines)
        return Slabs({i: merged([t.lines[i] for t in stacks if i in t.lines]) for i in lines}, stacks[0].height)
    outers, lookups = [t for t in terms if isinstance(t, Outer)], [t for t in terms if isinstance(t, Lookup)]
    if len(outers) + len(lookups) < len(terms):
        return Formed(sum((term.formed().values for term in terms[1:]), terms[0].formed().values))
    outer = Outer(_joined([t.left for t in outers]), _joined([t.right for t in outers])) if outers else None
    if not lookups:
        assert outer is not None
        return outer
    ids, rows = map(_joined, zip(*(t.placed() for t in lookups), strict=True))
    lookup = Lookup(ids, rows, lookups[0].height, None)
    return lookup if outer is None else TiedEmbedding(lookup, outer)
