"""Describes the columns and their effects, from the model's buffers and weights alone. This is post-processing."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedsketch.problem.description import Column, Description, Effect
from fedsketch.tasks.tables import naming
from fedsketch.tasks.tables.additive import grid
from fedsketch.tasks.tables.additive.model import UNIT, Additive
from fedsketch.tasks.tables.header import Header

_SOME = 0.02  # the share from which numbers, or texts, count towards a column's kind
_MOST_LEVELS = 5  # a column with no more numbers than this is shown by level, and not as a curve
_DATE = re.compile(r"date|datum|timestamp|(?<![a-z])dob(?![a-z])|_(?:at|on)$", re.IGNORECASE)
_DAYS = 3000, 50_000  # a date's largest distance from 1970: more than any year's number, and within 137 years


@dataclass(frozen=True)
class _Slots:
    """The slots of one column. A number moves its ramps, and any value sets the indicator of its code."""

    code: np.ndarray
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    weights: np.ndarray  # by slot and output, in the outputs' own units

    def effects(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """By value and output."""
        is_ramp = self.high > self.low
        ramps = ((numbers[:, None] - self.low) / np.where(is_ramp, self.high - self.low, 1)).clip(0, 1) - self.mean
        ramps *= (codes == grid.IS_NUMBER)[:, None]
        return np.where(is_ramp, ramps, (codes[:, None] == self.code) - self.mean) @ self.weights

    def of_numbers(self, numbers: np.ndarray) -> np.ndarray:
        return self.effects(numbers, np.full(len(numbers), grid.IS_NUMBER))

    def of_codes(self, codes: Sequence[int]) -> np.ndarray:
        return self.effects(np.zeros(len(codes)), np.array(codes, np.int64))


def _array(x: torch.Tensor) -> np.ndarray:
    return x.detach().cpu().numpy().astype(float)


def _slots(model: Additive) -> list[_Slots]:
    """For each column. The whitening is linear, so it folds into the weights."""
    whitened = _array(model.linear.weight) * _array(model.basis_scale)
    weights = (_array(model.basis) @ whitened.T) * (_array(model.scale) * UNIT)[:, None]
    if model.classes > 2:
        weights -= weights.mean(1, keepdims=True)  # what all classes gain changes no probability
    if not model.classes:
        weights *= float(model.label_scale)
    column, *parts = map(_array, (model.column, model.code, model.low, model.high, model.mean))
    in_use = (parts[0] != grid.NEVER) | (parts[2] > parts[1])
    return [_Slots(*(x[in_use & (column == index)] for x in (*parts, weights))) for index in range(model.columns)]


def _kind(name: str, numbers: float, texts: float, quantiles: np.ndarray) -> str:
    """The histograms do not tell a date from a number, so its name and its size must both suggest one."""
    if min(numbers, texts) >= _SOME:
        return "numbers and text"
    if numbers <= texts:
        return "category" if texts else "empty"
    return "date" if _DATE.search(name) and _DAYS[0] < abs(quantiles).max() < _DAYS[1] else "number"


def _values(model: Additive, index: int, name: str, shares: Mapping[str, float]) -> Column:
    numbers, texts, missing = _array(model.kind_shares[index]).tolist()
    quantiles, note = _array(model.quantiles[index]), "No value is frequent enough to be told from the noise."
    if not numbers + texts + missing:
        return Column(name=name, kind="unknown", note=note)
    if float(model.counts[index, grid.INTERVALS : grid.MISSING].max()) > 0.8 * float(model.units):
        note = "Nearly every row has the same value."
    has_numbers = numbers and (quantiles.any() or float(model.counts[index, grid.ZERO]) > float(model.units) / 2)
    quantiles[abs(quantiles) < 1e-12 * abs(quantiles).max()] = 0  # from the cells next to zero
    levels = np.linspace(0, 1, len(quantiles)).tolist()
    return Column(
        name=name,
        kind=_kind(name, numbers, texts, quantiles),
        missing_share=missing,
        quantiles=list(zip(levels, quantiles.tolist(), strict=True))[1:-1] if has_numbers else (),
        categories=list(shares.items()),
        note=note if numbers + texts else "No row seems to have a value.",
    )


def _usual_numbers(quantiles: np.ndarray) -> np.ndarray:
    """The few whole numbers that a column holds, if it is such a column. Noise may have spread some over fractions."""
    values, counts = np.unique(quantiles, return_counts=True)
    usual = values[(counts > 2) & (values == values.round())]
    if not 1 < len(usual) <= _MOST_LEVELS or np.isin(quantiles, usual).mean() < 0.5:
        return values[:0]
    return usual if np.isin(np.floor(quantiles), usual).mean() > 0.9 else values[:0]


def _points(slots: _Slots, quantiles: np.ndarray) -> np.ndarray:
    """Where a curve bends, but for the far tails."""
    knots = np.unique([x[slots.high > slots.low] for x in (slots.low, slots.high)])
    if not len(knots) or not len(quantiles) or quantiles[0] == quantiles[-1]:
        return knots
    return np.unique(knots.clip(quantiles[0], quantiles[-1]))


def _with_effects(column: Column, slots: _Slots, codes: list[int], kinds: np.ndarray, outputs: Sequence[str]) -> Column:
    """The importance is the root of the effects' mean square, over the column's values."""
    numbers, texts, missing = kinds.tolist()
    values = np.array([value for _, value in column.quantiles])
    shares = [share for _, share in column.categories]
    names, by_level = [name for name, _ in column.categories], slots.of_codes(codes)
    rare, (of_rare, of_missing) = max(texts - sum(shares), 0), slots.of_codes([grid.CODES, grid.IS_MISSING])
    every = np.vstack([slots.of_numbers(values), by_level, of_rare, of_missing])
    weights = np.array([*np.full(len(values), numbers / max(len(values), 1)), *shares, rare, missing])
    if codes and rare >= _SOME:
        names, by_level = [*names, "(any other)"], np.vstack([by_level, of_rare])
    points, usual = _points(slots, values), _usual_numbers(values)
    if len(usual) and column.kind != "date":
        names, by_level = [*(f"{x:g}" for x in usual), *names], np.vstack([slots.of_numbers(usual), by_level])
        points = points[:0]
    curves = slots.of_numbers(points)
    effects = [
        Effect(
            curve=list(zip(points.tolist(), curves[:, place].tolist(), strict=True)),
            levels=list(zip(names, by_level[:, place].tolist(), strict=True)),
            missing=float(of_missing[place]) if missing else None,
            output=output,
        )
        for place, output in enumerate(outputs)
    ]
    return replace(column, effects=effects, importance=float(weights @ (every**2).mean(1)) ** 0.5)


def _outcome(header: Header, model: Additive) -> Column | None:
    if not header.label:
        return None
    if header.classes:
        shares = list(zip(header.classes, model.class_shares.tolist(), strict=True))
        return Column(name=header.label, kind="label", categories=shares)
    note = f"Mean {float(model.label_mean):,.4g}, standard deviation {float(model.label_scale):,.4g}."
    return Column(name=header.label, kind="label", note=note)


def describe(header: Header, model: Additive, texts: Mapping[str, Collection[str]] = {}) -> Description:
    """`texts` are public values of the columns, which may give their categories names."""
    outputs, columns = header.classes if header.classes and model.classes > 2 else [""], []
    for index, (name, slots) in enumerate(zip(header.inputs, _slots(model), strict=True)):
        ranked = sorted(zip(slots.mean[slots.code >= 0].tolist(), slots.code[slots.code >= 0], strict=True))[::-1]
        codes = [int(code) for _, code in ranked]
        names = naming.names_of(codes, name in header.categorical, texts.get(name, ()))
        shares = np.array([share for share, _ in ranked])
        shares *= min(float(model.kind_shares[index, 1]) / max(shares.sum(), 1e-9), 1)  # noise may add up to more
        column = _values(model, index, name, dict(zip(names, shares.tolist(), strict=True)))
        if slots.weights.any():
            column = _with_effects(column, slots, codes, _array(model.kind_shares[index]), outputs)
        columns.append(column)
    public = [f"The names of the columns: {', '.join(filter(None, [header.label, *header.inputs]))}"]
    public += [f"The classes: {', '.join(header.classes)}"] if header.classes else []
    public += ["The test set's values, which give categories their names"] * any(texts.values())
    return Description(
        label=header.label,
        classes=header.classes or (),
        outcome=_outcome(header, model),
        columns=columns,
        units=float(model.units),
        public=public,
        notes=[naming.NOTE] * any(column.categories for column in columns),
    )
