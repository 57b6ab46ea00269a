"""Measures and sums many terms in few launches. They must share one bound and one factor on their cells."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedsketch.clipping.terms import Formed, Outer, Term, gram

Share = tuple[slice, Tensor]  # some neighbouring examples, and the table that their sum goes to

# Up to this many values, copying a term beside others costs less than launching kernels for it alone.
_SMALL = {"cpu": 1 << 15, "cuda": 1 << 21}


class _Single:
    def __init__(self, members: Sequence[tuple[slice, Term]]) -> None:
        self.cells, self.term = [cells for cells, _ in members], members[0][1]

    def squares(self) -> Tensor:
        return self.term.squares()

    def add_to(self, shares: Sequence[Share], scale: Tensor) -> None:
        for rows, table in shares:
            (self.term.examples(rows) if len(shares) > 1 else self.term).add_to(table[self.cells[0]], scale[rows])


class _SideBySide(_Single):
    """Formed terms of any shape, as one."""

    def __init__(self, members: Sequence[tuple[slice, Term]]) -> None:
        super().__init__(members)
        self.term = Formed(torch.cat([term.formed().values for _, term in members], 1))

    def add_to(self, shares: Sequence[Share], scale: Tensor) -> None:
        for rows, table in shares:
            total = table.new_zeros(self.term.cells)
            self.term.examples(rows).add_to(total, scale[rows])
            targets = [table[cells] for cells in self.cells]
            torch._foreach_add_(targets, total.split([len(target) for target in targets]))


class _Stacked(_Single):
    """Outer products of one shape, as one with more examples."""

    def __init__(self, members: Sequence[tuple[slice, Term]]) -> None:
        super().__init__(members)
        outers = [term for _, term in members if isinstance(term, Outer)]
        self.term = self._outer = Outer(torch.cat([t.left for t in outers]), torch.cat([t.right for t in outers]))

    def squares(self) -> Tensor:
        return self.term.squares().view(len(self.cells), -1).sum(0)

    def add_to(self, shares: Sequence[Share], scale: Tensor) -> None:
        layers = len(self.cells)
        factors = [x.unflatten(0, (layers, -1)) for x in self._outer.scaled(scale.repeat(layers))]
        for rows, table in shares:
            left, right = (x[:, rows].flatten(1, 2) for x in factors)
            torch._foreach_add_([table[cells] for cells in self.cells], torch.bmm(left.mT, right).flatten(1).unbind())


class Group:
    """Its sum will go to so many `tables`, each of which costs a launch."""

    def __init__(self, members: Sequence[tuple[slice, Term]], device: torch.device, tables: int = 1) -> None:
        small = _SMALL.get(device.type, 0) * tables
        kinds: defaultdict[object, list[tuple[slice, Term]]] = defaultdict(list)
        for cells, term in members:
            kind: object = id(term)
            if isinstance(term, Formed) and term.size * term.cells <= small:
                kind = Formed
            elif isinstance(term, Outer) and max(term.size * term.held, term.cells) <= small:
                kind = (term.positions, term.height, term.width)
            kinds[kind].append((cells, term))
        self._launches = [
            (_Single if len(same) == 1 else _SideBySide if kind is Formed else _Stacked)(same)
            for kind, same in kinds.items()
        ]

    def squares(self) -> Iterator[Tensor]:
        """Layers that read one input, as an attention's three do, share its Gram matrix."""
        last: tuple[tuple, Tensor] | None = None
        for launch in self._launches:
            term = launch.term
            if type(launch) is _Single and isinstance(term, Outer) and term.positions > 1 and term.ghost_cost < 1:
                identity = (term.right.data_ptr(), term.right.shape, term.right.stride())
                if last is None or last[0] != identity:
                    last = identity, gram(term.right)
                yield term.squares(last[1])
            else:
                yield launch.squares()

    def add_to(self, shares: Sequence[Share], scale: Tensor) -> None:
        """The shares cover all the examples."""
        for launch in self._launches:
            launch.add_to(shares, scale)
