"""Shares an aimed table's cells among the parameters, by what each can gain.

If the best weights differ from the present ones in every direction alike, a cell can lower the loss in proportion to
the curvature along it. That is the product of an eigenvalue of each axis.
"""

import heapq
import math
from collections.abc import Mapping, Sequence

from fedsketch.sketch.aim import Aim
from fedsketch.sketch.layout import Block, Layout

Sides = tuple[int, ...]  # of a parameter's first two axes, or as many as it has
_ENERGY_POWER = 0.25  # below 1, since a layer's energy also reflects the scale that its weights happen to have
_OF_A_VECTOR = 0.01  # the weight beside a bias or a scale can do most of what that can
_GROWTH = 16  # a side grows by this fraction of itself at a time


def best_sides(shapes: Mapping[str, Sequence[int]], aims: Mapping[str, Aim], cells: int) -> dict[str, Sides]:
    """Every side starts at 1, and the one that gains most for each new cell grows, until no more fit."""
    sides = {name: [min(size, 1) for size in shape[:2]] for name, shape in shapes.items()}
    sums = {
        name: [[0.0, *x.eigenvalues(len(x.vectors)).cumsum(0).tolist()] for x in aim.spectra]
        for name, aim in aims.items()
    }

    def cost(name: str, sides: Sequence[int]) -> int:
        return math.prod(sides) * math.prod(shapes[name][2:])

    def gain(name: str, sides: Sequence[int]) -> float:
        share = math.prod(total[side] for total, side in zip(sums[name], sides, strict=False))
        worth = math.prod(shapes[name][2:]) if len(sides) > 1 else _OF_A_VECTOR
        return aims[name].energy ** _ENERGY_POWER * share * worth

    offers: list[tuple[float, str, list[int], list[int]]] = []

    def offer(name: str) -> None:
        now = sides[name]
        for axis, side in enumerate(now):
            if side < shapes[name][axis]:
                grown = [*now[:axis], min(side + 1 + side // _GROWTH, shapes[name][axis]), *now[axis + 1 :]]
                rate = (gain(name, grown) - gain(name, now)) / (cost(name, grown) - cost(name, now))
                heapq.heappush(offers, (-rate, name, now, grown))

    left = cells - sum(cost(name, each) for name, each in sides.items())
    for name in aims:
        offer(name)
    while offers:
        _, name, before, grown = heapq.heappop(offers)
        if before is sides[name] and (more := cost(name, grown) - cost(name, before)) <= left:
            sides[name], left = grown, left - more
            offer(name)
    return {name: tuple(each) for name, each in sides.items()}


def aimed_layout(shapes: Mapping[str, Sequence[int]], aims: Mapping[str, Aim], sides: Mapping[str, Sides]) -> Layout:
    blocks, start = [], 0
    for name, shape in shapes.items():
        blocks.append(Block(name, tuple(shape), (*sides[name], *shape[2:]), 1, start, aim=aims.get(name)))
        start += blocks[-1].cells
    return Layout(tuple(blocks), 1)
