"""The term of a stack of weights of which a use touches only one, as in a mixture of experts."""

from collections.abc import Mapping

from torch import Tensor

from fedsketch.clipping.terms import Formed, Outer, Term


class Slabs(Term):
    """A table of `height` lines, each a whole weight. `lines` has a term for those that are not zero."""

    ghost_cost = 0.0  # forming it would write every line

    def __init__(self, lines: Mapping[int, Term], height: int) -> None:
        self.lines, self.height, first = lines, height, next(iter(lines.values()))
        self.size, self.cells, self.held = first.size, height * first.cells, sum(t.held for t in lines.values())

    @classmethod
    def of(cls, term: Term, line: int, sign: int, height: int) -> "Slabs":
        if isinstance(term, Outer) and term.cells > term.held:
            return cls({line: Outer(term.left if sign > 0 else -term.left, term.right)}, height)
        return cls({line: term.formed() if sign > 0 else Formed(-term.formed().values)}, height)

    def examples(self, which: slice) -> "Slabs":
        return Slabs({line: term.examples(which) for line, term in self.lines.items()}, self.height)

    def joined(self, count: int) -> "Slabs":
        return Slabs({line: term.joined(count) for line, term in self.lines.items()}, self.height)

    def formed(self) -> Formed:
        found = {line: term.formed().values for line, term in self.lines.items()}
        tables = next(iter(found.values())).new_zeros(self.size, self.height, self.cells // self.height)
        for line, values in found.items():
            tables[:, line] = values
        return Formed(tables)

    def squares(self) -> Tensor:
        first, *others = (term.squares() for term in self.lines.values())
        return sum(others, first)

    def add_to(self, total: Tensor, scale: Tensor) -> None:
        for line, term in self.lines.items():
            term.add_to(total.view(self.height, -1)[line], scale)
