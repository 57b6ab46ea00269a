"""Deals the model's slots out to the columns, from their histograms. All of this is post-processing."""

from typing import NamedTuple

import numpy as np
import torch

from fedsketch.problem.statistic import Tensors
from fedsketch.tasks.tables.additive import grid
from fedsketch.tasks.tables.additive.columns import Column
from fedsketch.tasks.tables.additive.distributions import Distribution
from fedsketch.tasks.tables.additive.model import QUANTILES

_RAMP_POWER = 0.25  # a column's ramps shrink by this power of their number, or its curve would outweigh all categories
_SIGNAL_PER_RAMP = 4  # units, in deviations of the noise, that a first ramp needs. Each further one needs more
_RADIUS = 1.1  # times a row's mean norm, so that the second moment clips few rows by much
# A stray bin has fewer units than so many deviations, and lies so many times the other bins' range away from them.
_STRAY_COUNT, _STRAY_DISTANCE = 6, 8


class _Slot(NamedTuple):
    column: int
    code: int
    low: float
    high: float
    mean: float
    scale: float
    variance: float  # before it is scaled
    priority: float


def _slots_of(index: int, column: Column, units: float, most_ramps: int) -> list[_Slot]:
    numbers, _, missing = column.kind_shares(units)
    shares = {code: min(count / units, 1) for code, count in column.categories.items()}
    if len(shares) == 1 and max(shares.values()) > 1 - 2 * column.deviation / units and not missing:
        return []  # a constant
    shares |= {grid.IS_MISSING: missing, grid.IS_NUMBER: numbers * bool(shares)}
    slots = [_Slot(index, code, 0, 0, p, 1, p * (1 - p), p) for code, p in shares.items() if 0 < p < 1]
    if column.numbers.total:
        signal = min(column.numbers.total / column.deviation, column.numbers.total / 10)
        knots = column.numbers.knots(int(np.clip((signal / _SIGNAL_PER_RAMP) ** (2 / 3), 2, most_ramps)))
        lows, highs, weights = knots[:-1].astype(float), knots[1:].astype(float), column.numbers.counts
        ramps = ((column.numbers.values[:, None] - lows) / (highs - lows)).clip(0, 1)
        means = np.average(ramps, 0, weights)
        variances = np.average((ramps - means) ** 2, 0, weights) * numbers
        scale = 1 / max(len(lows), 1) ** _RAMP_POWER
        for ramp in zip(lows, highs, means, variances, strict=True):
            slots.append(_Slot(index, grid.NEVER, *ramp[:3], scale, ramp[3], 1 + ramp[3]))
    return slots


def _without_strays(numbers: Distribution, deviation: float, least_width: float = 0) -> Distribution:
    """Now and then noise makes up a bin far from all others, which would decide any mean or spread."""
    share = min(_STRAY_COUNT * deviation / numbers.total, 0.4)
    low, high = numbers.quantiles(np.array([share, 1 - share]))
    reach = _STRAY_DISTANCE * max(high - low, least_width) or np.inf
    kept = (low - reach <= numbers.highs) & (numbers.lows <= high + reach)
    return Distribution(numbers.lows[kept], numbers.highs[kept], numbers.counts[kept])


def _label(label: Distribution, deviation: float) -> tuple[float, float]:
    """The mean and the standard deviation, with the farthest values drawn in."""
    if not label.total:
        return 0.0, 1.0
    label = _without_strays(label, deviation)
    values = label.values.clip(*label.quantiles(np.array([0.002, 0.998])))
    mean = np.average(values, weights=label.counts)
    spread = np.average((values - mean) ** 2, weights=label.counts) ** 0.5
    return mean, spread or np.average(label.highs - label.lows, weights=label.counts)


def _rows(rows: Distribution, deviation: float) -> tuple[float, float]:
    """The mean number of rows in a unit, and a number that the units of nearly all rows stay within."""
    rows = _without_strays(rows, deviation, 1) if rows.total else rows
    values = np.floor(rows.values).clip(1)
    if rows.counts[values > 1].sum() < 4 * deviation:  # noise alone makes that many units of several rows
        return 1.0, 1.0
    most = np.floor(rows.quantiles(np.array([0.99]), rows.counts * values)[0])
    return np.average(values, weights=rows.counts), max(most, 1)


def dealt(histograms: list[Column], pool: int, units: float) -> Tensors:
    """The model's buffers. If the pool is too small, the rarest categories go without a slot."""
    *columns, rows, label = histograms
    most_ramps = int(np.clip(0.7 * pool / max(sum(column.numbers.total > 0 for column in columns), 1), 1, 24))
    wanted = [slot for index, column in enumerate(columns) for slot in _slots_of(index, column, units, most_ramps)]
    chosen = sorted(sorted(wanted, key=lambda slot: -slot.priority)[: pool - 1])
    constant, dead = _Slot(0, grid.NEVER, 0, 0, -1, 1, 1, 0), _Slot(0, grid.NEVER, 0, 0, 0, 0, 0, 0)
    slots = [constant, *chosen, *[dead] * (pool - 1 - len(chosen))]
    levels = np.linspace(0, 1, QUANTILES)
    numbers = {
        **{name: [getattr(slot, name) for slot in slots] for name in ("low", "high", "mean", "scale")},
        **dict(zip(("label_mean", "label_scale"), _label(label.numbers, label.deviation), strict=True)),
        **dict(zip(("mean_rows", "most_rows"), _rows(rows.numbers, rows.deviation), strict=True)),
        "radius": _RADIUS * sum(slot.variance * slot.scale**2 for slot in slots) ** 0.5,
        "kind_shares": [column.kind_shares(units) for column in columns],
        "quantiles": [c.numbers.quantiles(levels) if c.numbers.total else 0 * levels for c in columns],
    }
    return {name: torch.tensor(np.array(values), dtype=torch.float32) for name, values in numbers.items()} | {
        "column": torch.tensor([slot.column for slot in slots]),
        "code": torch.tensor([slot.code for slot in slots], dtype=torch.int32),
    }
