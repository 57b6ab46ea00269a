"""A card for each column, which shows its values or its effect on the model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsketch.problem.description import Column, Effect
from fedsketch.reports.page.geometry import Axis, Bar, Label, Plot, Point, bars, finite
from fedsketch.reports.page.wording import day, is_number, number, percent, rough_percent

_SIZE = (260, 140)
_UNUSED = "The model does not use this column."
_MOST_BARS = 8
_MOST_EFFECTS = 4  # classes on a card


@dataclass(frozen=True)
class Panel:
    caption: str = ""
    plot: Plot | None = None
    bars: Sequence[Bar] = ()
    note: str = ""


@dataclass(frozen=True)
class Card:
    name: str
    about: str
    panels: Sequence[Panel]
    importance: float | None = None  # in percent of the largest


def _label(column: Column) -> Label:
    return day if column.kind == "date" else number


def _across(column: Column, points: Sequence[Point]) -> Axis:
    values = [x for x, _ in points]
    if column.kind != "date":
        return Axis.for_column(values, number, 4)
    low, high = min(values), max(*values, min(values) + 1)
    return Axis((low, high), [(x, day(x)) for x in np.interp([0.1, 0.5, 0.9], [0, 1], [low, high]).tolist()])


def _about(column: Column) -> str:
    share = column.missing_share
    if share is None or not is_number(share):
        return column.kind
    return f"{column.kind}, {rough_percent(share)} missing" if share else f"{column.kind}, no gaps seen"


def _left_out(count: int, what: str) -> str:
    return f"{count} {what} not shown." if count > 0 else ""


def quartiles(column: Column) -> str:
    if not (points := finite(column.quantiles)):
        return ""
    shares, values = zip(*points, strict=True)
    low, middle, high = map(_label(column), np.interp([0.25, 0.5, 0.75], shares, values).tolist())
    return f"Median {middle}; middle half {low} to {high}."


def _values(column: Column) -> list[Panel]:
    panels = []
    if points := finite((value, share) for share, value in column.quantiles):
        up = Axis((0, 1), [(0, "0%"), (0.5, "50%"), (1, "100%")])
        plot = Plot(f"Values of {column.name}", points, _across(column, points), up, _SIZE)
        panels.append(Panel(plot=plot, note=quartiles(column)))
    if largest := sorted((each for each in column.categories if is_number(each[1])), key=lambda each: -each[1]):
        note = _left_out(len(largest) - _MOST_BARS, "with smaller shares")
        panels.append(Panel(bars=bars(largest[:_MOST_BARS], 0, 1, percent), note=note))
    return panels or [Panel(note=column.note or "No value was frequent enough to show.")]


def value_cards(columns: Sequence[Column]) -> list[Card]:
    return [Card(column.name, _about(column), _values(column)) for column in columns]


def _in_natural_order(label: str) -> list[str | int]:
    """So that 9 comes before 10, and a remark in brackets last."""
    parts = re.split(r"([0-9]{1,18})", label.strip("\u201c\u201d").casefold())
    return [label.startswith(("(", "unnamed")), *(int(x) if place % 2 else x for place, x in enumerate(parts))]


def _reach(effect: Effect) -> float:
    sizes = [y for _, y in (*effect.curve, *effect.levels, ("", effect.missing or 0))]
    return max((abs(size) for size in sizes if is_number(size) and abs(size) < 1e300), default=0)


def _effect(column: Column, effect: Effect, up: Axis) -> Panel:
    levels = sorted((each for each in effect.levels if is_number(each[1])), key=lambda each: -abs(each[1]))
    shown = sorted(levels[:_MOST_BARS], key=lambda each: -each[1])
    if len(levels) <= _MOST_BARS:
        shown.sort(key=lambda each: _in_natural_order(each[0]))
    if effect.missing is not None:
        shown.append(("(missing)", effect.missing))
    plot = None
    if points := finite(effect.curve):
        across = _across(column, points)
        zero = [(across.stops[0], 0.0), (across.stops[-1], 0.0)]
        plot = Plot(f"Effect of {column.name}", points, across, up, _SIZE, zero)
    rows = bars(shown, up.stops[0], up.stops[-1], lambda x: f"{x:+z.2f}" if 0.1 < up.stops[-1] < 100 else number(x))
    return Panel(effect.output, plot, rows, _left_out(len(levels) - _MOST_BARS, "with smaller effects"))


def effect_cards(columns: Sequence[Column]) -> list[Card]:
    """The most important first, and all on one scale. There are none if the model has no effects to show."""
    effects = [effect for column in columns for effect in column.effects]
    if not effects:
        return []
    reach = max(map(_reach, effects))
    up = Axis.linear([-reach, reach], most=6)

    def weight(column: Column) -> float:
        return max(column.importance, 0) if column.importance and is_number(column.importance) else 0

    cards, most = [], max(map(weight, columns))
    for column in sorted(columns, key=weight, reverse=True):
        largest = sorted(column.effects, key=_reach, reverse=True)[:_MOST_EFFECTS]
        panels = [_effect(column, effect, up) for effect in column.effects if effect in largest]
        if (
            note := _left_out(len(column.effects) - _MOST_EFFECTS, "more classes, with smaller effects,")
            if panels
            else _UNUSED
        ):
            panels.append(Panel(note=note))
        cards.append(Card(column.name, _about(column), panels, round(100 * weight(column) / most, 1) if most else None))
    return cards
