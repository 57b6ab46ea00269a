"""How a factored sketch shares its table among parameters. Part of the wire format (docs/formats.md).

A parameter's first two axes are folded and the rest are kept. Folding n values into m adds squared
error in proportion to n / m, so for layers of like gradient norm the total is least when each gets
cells in proportion to the square root of its size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedsketch.errors import FedsketchError

# An example's squared norm varies by 68% from hash to hash at 8 x 8, so sides shrink further only if they must.
_LEAST_SIDES = (8, 4, 2, 1)


@dataclass(frozen=True)
class Block:
    """Where one parameter lies in each row of the table."""

    name: str
    shape: tuple[int, ...]
    folded: tuple[int, ...]
    groups: int  # a grouped convolution's first axis folds within its groups
    start: int

    @property
    def cells(self) -> int:
        return math.prod(self.folded)


@dataclass(frozen=True)
class Layout:
    blocks: tuple[Block, ...]
    rows: int

    @property
    def columns(self) -> int:
        return self.blocks[-1].start + self.blocks[-1].cells

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    @property
    def parameters(self) -> int:
        return sum(math.prod(block.shape) for block in self.blocks)


def plan_layout(
    shapes: Mapping[str, Sequence[int]], groups: Mapping[str, int], compression: float, rows: int
) -> Layout:
    """A layout whose `rows` rows together are at least `compression` times smaller than the parameters."""
    if not 1 <= compression < math.inf:
        raise FedsketchError(f"compression must be at least 1, not {compression}")
    if not isinstance(rows, int) or rows < 1:
        raise FedsketchError(f"rows must be a whole number of at least 1, not {rows}")
    tensors = [(tuple(shape), groups.get(name, 1)) for name, shape in shapes.items()]
    blocks, start = [], 0
    for name, (shape, group_count), folded in zip(shapes, tensors, _fit(tensors, compression, rows), strict=True):
        blocks.append(Block(name, shape, folded, group_count, start))
        start += blocks[-1].cells
    return Layout(tuple(blocks), rows)


def _fit(tensors: list[tuple[tuple[int, ...], int]], compression: float, rows: int) -> list[tuple[int, ...]]:
    total = sum(math.prod(shape) for shape, _ in tensors)
    budget = total / compression / rows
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
    most = math.floor(10 * total / rows / cells(shapes_at(0, 1, False))) / 10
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
