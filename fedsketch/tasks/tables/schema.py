"""What the columns of a table mean, and how public rows tell."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings
from fedsketch.tasks.folders import key
from fedsketch.tasks.schemas import Names, Strict
from fedsketch.tasks.tables.cells import MISSING, Numbers, category, readings
from fedsketch.tasks.tables.sheets import Sheet, read_sheets

_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 20
_TOTALS = frozenset(["total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "totaal", "totale"])
_AVERAGES = frozenset(["average", "mean", "mittelwert", "moyenne"])  # in public rows these may be categories
_UNITS = "%$€£¥ \u00a0"


class Column(Strict):
    range: tuple[float, float] | None = None
    mean: float | None = None
    deviation: float | None = Field(None, gt=0)
    categories: Names | None = Field(None, min_length=1)

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        if set(self.model_dump(exclude_none=True)) not in ({"range"}, {"mean", "deviation"}, {"categories"}):
            raise ValueError("give a range, or a mean and a deviation, or categories")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("a range goes from low to high")
        return self

    @property
    def width(self) -> int:
        return len(self.categories) if self.categories else 1

    @property
    def scale(self) -> tuple[float, float]:
        """What is subtracted, and what then divides. A range becomes -2..2."""
        if self.range:
            return sum(self.range) / 2, (self.range[1] - self.range[0]) / 4
        assert self.mean is not None and self.deviation is not None
        return self.mean, self.deviation


class Schema(Strict):
    label: str
    decimal: Literal[".", ","] | None = None
    columns: dict[str, Column]

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        names = set(map(key, self.columns))
        if len(names) != len(self.columns):
            raise ValueError("two columns have one name")
        if key(self.label) not in names or len(names) < 2:
            raise ValueError(f"columns must describe the label {self.label!r} and at least one more")
        if self.target.categories and self.target.width < 2:
            raise ValueError(f"the label {self.label!r} needs at least two classes")
        return self

    @property
    def target(self) -> Column:
        return next(column for name, column in self.columns.items() if key(name) == key(self.label))

    @property
    def features(self) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if key(name) != key(self.label)}


def data_rows(sheet: Sheet, categories: frozenset[str] | None = None) -> Iterator[tuple[int, list[str]]]:
    """A spreadsheet's row of totals is no example, and would carry every other row's values."""
    words = _TOTALS if categories is None else (_TOTALS | _AVERAGES) - categories
    for line, cells in sheet.rows():
        if category(first := next(filter(None, cells), "")).rstrip(":") in words:
            raise sheet.error(line, f"{first!r} looks like a row of totals: remove it")
        yield line, cells


def derive(path: Path, settings: Settings) -> dict[str, Any]:
    """From public rows. Every named column is used, except the one that names clients."""
    if not settings.label:
        raise FedsketchError("task csv needs --label, the column to predict")
    sheets = [(sheet, list(data_rows(sheet))) for sheet in read_sheets(path, [settings.label])]
    if not any(rows for _, rows in sheets):
        raise FedsketchError(f"{path} holds no rows")
    sheets = [(sheet, rows) for sheet, rows in sheets if sheet.lines]  # a blank file names no columns
    # Semicolons suggest decimal commas, but some programs write them with points; tabs suggest nothing.
    marks = {
        "".join(readings(cell)) for sheet, rows in sheets if sheet.delimiter != "," for _, row in rows for cell in row
    }
    decimal = "." if "." in marks and "," not in marks else None
    readers = [Numbers(sheet, decimal) for sheet, _ in sheets]
    columns = {}
    for name in sheets[0][0].header:
        if name and key(name) != key(settings.client_column or ""):
            places = [sheet.column(name) for sheet, _ in sheets]
            cells = [
                (numbers, line, row[place])
                for (_, rows), numbers, place in zip(sheets, readers, places, strict=True)
                for line, row in rows
                if row[place].lower() not in MISSING
            ]
            columns[name] = _described(path, name, cells, key(name) == key(settings.label))
    return {"label": settings.label, "decimal": decimal, "columns": columns}


def _described(path: Path, name: str, cells: list[tuple[Numbers, int, str]], is_label: bool) -> dict[str, Any]:
    advice = "remove the column from this file, or write a schema"
    if not cells:
        raise FedsketchError(f"column {name!r} of {path} is empty: {advice}")
    if 2 * sum(bool(readings(cell.strip(_UNITS))) for *_, cell in cells) > len(cells):
        values = [numbers.read(line, name, cell) or 0.0 for numbers, line, cell in cells]
        if is_label and all(x.is_integer() for x in values) and len(set(values)) <= _MOST_NUMBERED_CLASSES:
            return {"categories": [str(int(x)) for x in sorted(set(values))]}
        return {"mean": statistics.fmean(values), "deviation": statistics.pstdev(values) or 1.0}
    names = {category(cell): cell for *_, cell in reversed(cells)}
    if len(names) > min(_MOST_CATEGORIES, max(10, len(cells) // 2)):
        raise FedsketchError(
            f"column {name!r} of {path} holds neither plain numbers nor a few categories, "
            f"but {len(names)} values such as {cells[0][2]!r}: {advice}"
        )
    return {"categories": [names[found] for found in sorted(names)]}
