"""Where a chart's lines, ticks and bars go. The templates turn these numbers into SVG."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedsketch.reports.page.wording import is_number, number

Label = Callable[[float], str]
Point = tuple[float, float]

LEFT, RIGHT, TOP = 44, 18, 8  # margins of a plot


def finite(points: Iterable[Sequence[float]]) -> list[Point]:
    return [(x, y) for x, y in points if is_number(x) and is_number(y) and max(abs(x), abs(y)) < 1e300]


@dataclass(frozen=True)
class Axis:
    """`stops` are evenly spaced along the axis, and values between them are placed in proportion."""

    stops: Sequence[float]
    ticks: Sequence[tuple[float, str]]
    title: str = ""

    def place(self, value: float) -> float:
        return float(np.interp(value, self.stops, np.linspace(0, 1, len(self.stops))))

    @classmethod
    def linear(cls, values: Sequence[float], title: str = "", label: Label = number, most: int = 5) -> "Axis":
        """From one round number to another, in about `most` steps at most."""
        low, high = min(values), max(values)
        if high - low <= 1e-9 * max(abs(high), 1e-9):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        power = 10.0 ** math.floor(math.log10((high - low) / most))
        step = next(power * each for each in (1, 2, 5, 10, 20) if power * each * most >= (high - low) * (1 - 1e-9))
        ticks = [step * i for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
        if len(set(map(label, ticks))) < len(ticks):
            label = "{:.8g}".format
        return cls((ticks[0], ticks[-1]), [(tick, label(tick)) for tick in ticks], title)

    @classmethod
    def for_column(cls, values: Sequence[float], label: Label, most: int) -> "Axis":
        """A long tail would squeeze most values into a corner, so such a column's points are evenly spaced."""
        stops = sorted(set(values))
        if len(stops) < 4 or max(b - a for a, b in itertools.pairwise(stops)) < 0.6 * (stops[-1] - stops[0]):
            return cls.linear(stops, label=label, most=most)
        picks = sorted({round(i * (len(stops) - 1) / most) for i in range(most + 1)})
        return cls(stops, [(stops[i], label(stops[i])) for i in picks], "uneven scale")


class Plot:
    """One line through `points`, with a dashed `guide` to compare it with. Coordinates are those of the SVG."""

    def __init__(
        self,
        title: str,
        points: Sequence[Point],
        x: Axis,
        y: Axis,
        size: tuple[int, int],
        guide: Sequence[Point] = (),
        dots: bool = False,
    ) -> None:
        self.title, self.x_title, self.y_title, self.dots = title, x.title, y.title, dots
        self.width, self.height = size
        self.left, self.right = LEFT + 12 * bool(y.title), self.width - RIGHT
        self.top, self.bottom = TOP, self.height - 20 - 14 * bool(x.title)

        def across(value: float) -> float:
            return round(self.left + x.place(value) * (self.right - self.left), 1)

        def up(value: float) -> float:
            return round(self.bottom - y.place(value) * (self.bottom - self.top), 1)

        self.points, self.guide = ([(across(a), up(b)) for a, b in line] for line in (points, guide))
        self.x_ticks = [(across(value), text) for value, text in x.ticks]
        self.y_ticks = [(up(value), text) for value, text in y.ticks]


class Bar(NamedTuple):
    label: str
    text: str
    start: float  # in percent of the chart's width
    width: float
    negative: bool


def bars(items: Iterable[tuple[str, float]], low: float, high: float, text: Label) -> list[Bar]:
    """Bars from 0, in a chart that runs from `low` to `high`."""

    def place(value: float) -> float:
        return round(100 * (min(max(value, low), high) - low) / (high - low or 1), 1)

    return [
        Bar(label, text(value), place(min(value, 0)), round(max(abs(place(value) - place(0)), 1.5), 1), value < 0)
        for label, value in items
        if is_number(value)
    ]
