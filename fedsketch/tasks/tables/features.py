"""Turns rows into a model's inputs and labels, as a schema says."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from fedsketch.tasks.tables.blocks import Block, Doubts, Sheet, joined, require_fit
from fedsketch.tasks.tables.categories import Categories
from fedsketch.tasks.tables.cells import category
from fedsketch.tasks.tables.numbers import Numbers
from fedsketch.tasks.tables.schema import FAR, Column, Schema
from fedsketch.tasks.tables.totals import AVERAGES, TOTALS, rows_that_begin_with

_MANY_GAPS = 10  # empty cells in one column of a file, from which it matters what they stand for
_LARGEST_INPUT = float(np.finfo(np.float32).max)


def encode(
    schema: Schema, sheets: Sequence[Sheet], select: Callable[[Block], Block] = lambda block: block
) -> tuple[Tensor, Tensor]:
    """Features in the schema's order, and the labels. `select` may leave out rows before they are read."""
    encoder = _Encoder(schema, sheets)
    known = {category(name) for column in schema.columns.values() for name in column.categories or ()}
    inputs = [np.zeros((0, encoder.width), np.float32)]
    labels = [np.zeros(0, np.int64) if schema.target.categories else np.zeros((0, 1), np.float32)]
    for sheet in sheets:
        encoder.begin(sheet)
        for block in filter(len, map(select, sheet.blocks())):
            for row, text in rows_that_begin_with(block, (TOTALS | AVERAGES) - known):
                raise block.error(row, f"{text!r} looks like a row of totals: remove it")
            inputs.append(encoder.inputs(block))
            labels.append(encoder.labels(block))
        encoder.finish()
    return joined(inputs), joined(labels)


def features(schema: Schema, sheet: Sheet) -> Tensor:
    """The features of a table that needs no label, with a row for each of its rows, even an empty one."""
    encoder = _Encoder(schema, [sheet])
    encoder.begin(sheet)
    inputs = [np.zeros((0, encoder.width), np.float32), *map(encoder.inputs, sheet.blocks(keep_empty=True))]
    encoder.finish()
    return joined(inputs)


class _Encoder:
    """Reads one sheet after another, and at the end of each warns of what was odd in it."""

    def __init__(self, schema: Schema, sheets: Sequence[Sheet]) -> None:
        self._schema, self._features, self._target = schema, schema.features, schema.target
        self._categories = {name: Categories(x.categories) for name, x in self._features.items() if x.categories}
        self._classes = Categories(self._target.categories) if self._target.categories else None
        self.width = sum(column.width for column in self._features.values())
        require_fit(sheets, 4 * self.width + 8)

    def begin(self, sheet: Sheet) -> None:
        for name in self._features:
            sheet.column(name)
        self._sheet, self._doubts, self._first_line = sheet, Doubts(), 0
        self._gaps = Counter[str]()  # by column: the empty cells that became the middle of a range
        self._numbers, self._empty = Numbers(sheet, self._schema.decimal, self._doubts), dict.fromkeys(self._features)

    def inputs(self, block: Block) -> np.ndarray:
        """A scaled number, or a 1 at the category. A missing value is all zeros, unless the schema gives one."""
        inputs, start = np.zeros((self.width, len(block)), np.float32), 0  # a column at a time is faster
        self._first_line = self._first_line or block.lines[0]
        for name, column in self._features.items():
            if column.categories:
                places = self._places(block, name)
                rows = np.flatnonzero(places >= 0)
                inputs[start + places[rows], rows] = 1
            else:
                inputs[start] = self._filled(self._scaled(block, name, column), name, column)
            start += column.width
        return inputs.T

    def labels(self, block: Block) -> np.ndarray:
        name = self._schema.label
        if self._classes:
            return self._classes.labels(block, name)
        values = self._scaled(block, name, self._target)
        if np.isnan(values).any():
            raise block.error(int(np.isnan(values).argmax()), f"the label {name!r} is missing")
        return values.astype(np.float32)[:, None]

    def finish(self) -> None:
        self._doubts.warn()
        for name in self._empty if self._first_line else ():
            problem = self._sheet.error(self._first_line, f"column {name!r} has no value in any row")
            warnings.warn(str(problem), stacklevel=1)
        for name, count in self._gaps.items():
            if count >= _MANY_GAPS and name not in self._empty:
                warnings.warn(
                    f"{self._sheet.name}: {count} missing cells in column {name!r} count as the middle of its range, "
                    f"{self._features[name].scale[0]:g}: give the column a usual value as `missing` in the schema",
                    stacklevel=1,
                )

    def _filled(self, values: np.ndarray, name: str, column: Column) -> np.ndarray:
        gaps, (centre, unit) = np.isnan(values), column.scale
        if column.range and column.missing is None:
            self._gaps[name] += int(gaps.sum())
        return np.where(gaps, 0 if column.missing is None else (column.missing - centre) / unit, values)

    def _places(self, block: Block, name: str) -> np.ndarray:
        cells, categories = block.cells(name), self._categories[name]
        places = categories.places(cells, by_value=block.sheet.delimiter is None)  # a stored number has no spelling
        missing = cells.missing(places < 0)
        if not missing.all():
            self._empty.pop(name, None)
        if not self._features[name].others and (unknown := (places < 0) & ~missing).any():
            problem = f"is not among the schema's {categories.names}"
            self._doubts.add(block, name, cells, unknown, problem, "cells count as missing")
        return places[cells.codes]

    def _scaled(self, block: Block, name: str, column: Column) -> np.ndarray:
        cells, (centre, unit) = block.cells(name), column.scale
        values = (self._numbers.read(block, name, cells) - centre) / unit
        if not np.isnan(values).all():
            self._empty.pop(name, None)
        if (too_large := abs(values) > _LARGEST_INPUT).any():
            raise block.error(int(too_large.argmax()), f"the value in column {name!r} is too large for its scale")
        if (far := abs(values) > FAR).any():
            chosen = np.bincount(cells.codes, far) > 0
            scale = f"range {list(column.range)}" if column.range else f"mean {centre:g} and deviation {unit:g}"
            self._doubts.add(
                block, name, cells, chosen, f"is far off the schema's {scale}", "cells may be in another unit"
            )
        return values
