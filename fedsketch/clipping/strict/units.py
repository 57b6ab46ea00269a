"""Sums the rows of a unit so that no other unit can decide how they round.

Each row's terms are a function of that row, bit for bit, and are float64. But huge rows that cancel would magnify even
float64's rounding, so:

- A unit that fits in a pass is never split. A larger one has passes of its own, cut at multiples of the width.
- Formed terms are added value by value, in an order that only the unit's size decides.
- Outer products stay in factors only while the unit's norm is at least a sixteenth of the sum of their norms. Rounding
  then grows at most 256-fold, in the squared norm. Any other unit is formed alone, and that very vector is measured
  and added. At the threshold the two ways agree to about 1e-13, so it does not matter which side a unit falls on.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedsketch.clipping import modes
from fedsketch.clipping.bounds import Bounds
from fedsketch.clipping.terms import Outer, Term
from fedsketch.clipping.units import Gradients, UnitOrder, UnitSum

_MOST_CANCELLING = 16


def packed(order: UnitOrder, width: int) -> Iterator[range]:
    """Ranks of units that fit in one pass together, or of a single unit that does not fit in any."""
    first = 0
    while first < order.count:
        ranks = order.whole_within(first, order.starts[first] + width) or range(first, first + 1)
        yield ranks
        first = ranks.stop


class ExactSum(UnitSum):
    """A sum whose kernels see one unit's rows and nothing else."""

    def _add_term(self, total: Tensor, term: Term) -> None:
        if isinstance(term, Outer):  # copies, since a product's rounding depends on where its factors lie in memory
            left, right = (x[:, 0].clone(memory_format=torch.contiguous_format) for x in (term.left, term.right))
            total.add_((left.T @ right).flatten())
        else:
            total.add_(term.joined(term.size).formed().values[0])


def add_units(rows: Gradients, size: int, table: Tensor, bounds: Bounds) -> Tensor:
    """Adds each `size` neighbours of `rows` to `table` as one clipped unit, and returns the units' norms."""
    units = rows.joined(size)
    outers = [(part.scale, term) for part, term in units.terms.items() if isinstance(term, Outer)]
    if size == 1 or not outers:
        return modes.add_clipped(units.as_pass(), table, bounds, "fused")
    uncancelled = [scale * (term.left.norm(dim=2) * term.right.norm(dim=2)).sum(1) for scale, term in outers]
    floor = torch.stack(uncancelled).norm(dim=0) / _MOST_CANCELLING
    norms = modes.add_clipped(units.as_pass(), table, bounds, "fused", floor)
    for unit in (~norms.isfinite()).nonzero().flatten().tolist():
        alone = ExactSum(table)
        alone.add(rows[unit * size : (unit + 1) * size])
        norms[unit] = alone.add_clipped(bounds)[0]
    return norms
