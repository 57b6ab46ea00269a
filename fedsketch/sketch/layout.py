"""How a factored sketch shares its table among parameters. Part of the wire format (docs/formats.md).

A parameter's first two axes are folded and the rest are kept. Folding n values into m adds squared
error in proportion to n / m, so for layers of like gradient norm the total is least when each gets
cells in proportion to the square root of its size.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fedsketch.errors import FedsketchError
from fedsketch.sketch.aim import Aim

# An example's squared norm varies by 68% from hash to hash at 8 x 8, so sides shrink further only if they must.
_LEAST_SIDES = (8, 4, 2, 1)


class Folding(NamedTuple):
    """What a layout is made from, besides the model. The default leaves every parameter as it is."""

    compression: float = 1
    rows: int = 1
    whole: frozenset[str] = frozenset()
    aimed: "Layout | None" = None  # the layout itself, if it is aimed: shapes alone do not give it


@dataclass(frozen=True)
class Block:
    """Where one parameter lies in each row of the table or, if `whole`, once before the rows."""

    name: str
    shape: tuple[int, ...]
    folded: tuple[int, ...]
    groups: int  # a grouped convolution's first axis folds within its groups
    start: int
    whole: bool = False
    aim: Aim | None = None  # with one, bases take the place of the hashes

    @property
    def cells(self) -> int:
        return math.prod(self.folded)


@dataclass(frozen=True)
class Layout:
    blocks: tuple[Block, ...]
    rows: int

    @cached_property
    def whole_cells(self) -> int:
        return sum(block.cells for block in self.blocks if block.whole)

    @cached_property
    def columns(self) -> int:
        return sum(block.cells for block in self.blocks if not block.whole)

    @property
    def cells(self) -> int:
        return self.whole_cells + self.rows * self.columns

    @property
    def parameters(self) -> int:
        return sum(math.prod(block.shape) for block in self.blocks)

    def made_up(self) -> "Layout":
        """For checks. Bases that a server had a say in could hide a fault from them."""
        return replace(self, blocks=tuple(replace(b, aim=b.aim.made_up()) if b.aim else b for b in self.blocks))


def plan_layout(
    shapes: Mapping[str, Sequence[int]],
    groups: Mapping[str, int],
    compression: float,
    rows: int,
    whole: Collection[str] = (),
) -> Layout:
    """A layout at least `compression` times smaller than the parameters. Those named in `whole` are not sketched."""
    if not 1 <= compression < math.inf:
        raise FedsketchError(f"compression must be at least 1, not {compression}")
    if not isinstance(rows, int) or rows < 1:
        raise FedsketchError(f"rows must be a whole number of at least 1, not {rows}")
    if unknown := sorted(set(whole) - set(shapes)):
        raise FedsketchError(f"{unknown[0]!r} is not a trainable parameter, so it cannot travel whole")
    tensors = [(tuple(shape), groups.get(name, 1)) for name, shape in shapes.items() if name not in whole]
    fitted = iter(_fit(tensors, sum(math.prod(shapes[name]) for name in set(whole)), compression, rows))
    blocks, starts = [], {True: 0, False: 0}
    for name, shape in shapes.items():
        kept = name in whole
        folded = tuple(shape) if kept else next(fitted)
        blocks.append(Block(name, tuple(shape), folded, groups.get(name, 1), starts[kept], kept))
        starts[kept] += blocks[-1].cells
    return Layout(tuple(blocks), rows)


def _fit(
    tensors: list[tuple[tuple[int, ...], int]], whole: int, compression: float, rows: int
) -> list[tuple[int, ...]]:
    total = sum(math.prod(shape) for shape, _ in tensors)
    budget = ((total + whole) / compression - whole) / rows
    if budget >= total:
        return [shape for shape, _ in tensors]
    vectors_fit = 2 * sum(math.prod(shape) for shape, _ in tensors if len(shape) < 2) <= budget

    def shapes_at(share: float, least: int, whole_vectors: bool) -> list[tuple[int, ...]]:
        return [
            shape if whole_vectors and len(shape) < 2 else _shrink(shape, groups, share, least)
            for shape, groups in tensors
        ]

    def cells(shapes: list[tuple[int, ...]]) -> int:
        return sum(map(math.prod, shapes))

    for least in _LEAST_SIDES:
        for whole_vectors in (vectors_fit, False):
            if cells(shapes_at(0, least, whole_vectors)) > budget:
                continue
            low, high = 0.0, math.sqrt(total)
            for _ in range(32):
                share = (low + high) / 2
                low, high = (share, high) if cells(shapes_at(share, least, whole_vectors)) <= budget else (low, share)
            return shapes_at(low, least, whole_vectors)
    most = math.floor(10 * (total + whole) / (whole + rows * cells(shapes_at(0, 1, False)))) / 10
    raise FedsketchError(f"compression {compression:g} is too high: with {rows} row(s) this model allows {most:g}")


def _shrink(shape: tuple[int, ...], groups: int, share: float, least: int) -> tuple[int, ...]:
    """The shape of about `share * sqrt(size)` cells whose two folded sides are most alike."""
    if not shape or 0 in shape:
        return shape
    outputs, inputs = shape[0] // groups, math.prod(shape[1:2])
    area = share * math.sqrt(math.prod(shape)) / (groups * math.prod(shape[2:]))

    def side(wanted: float, full: int) -> int:
        return min(full, max(least, int(wanted)))

    short = side(math.sqrt(area), min(outputs, inputs))
    long = side(area / short, max(outputs, inputs))
    sides = (groups * short, long) if outputs <= inputs else (groups * long, short)
    return (*sides[: len(shape)], *shape[2:])
