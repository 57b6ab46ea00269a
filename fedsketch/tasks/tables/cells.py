"""Reads numbers and categories. A cell's value depends on the cell, the delimiter and the schema alone."""

import functools
import re

from fedsketch.tasks.folders import key
from fedsketch.tasks.tables.sheets import Sheet

MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "?", "-"])
_LARGEST = 1e30


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    thousands = rf"[1-9]\d{{0,2}}(?P<gap>[{other}'\u2019 \u00a0\u202f\u2009])\d{{3}}(?:(?P=gap)\d{{3}})*"
    return re.compile(rf"[+-]?(?:(?:{thousands}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


@functools.lru_cache(maxsize=2**14)
def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    cell, values = cell.replace("\u2212", "-"), {}
    for mark, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(cell):
            values[mark] = float((cell.replace(match["gap"], "") if match["gap"] else cell).replace(mark, "."))
    return values


@functools.lru_cache(maxsize=2**14)
def category(cell: str) -> str:
    """Programs write the category 1 as 1.0 in a column that has gaps."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", key(cell))


class Numbers:
    """The numbers of one sheet. Only a cell such as 1.234 or 1,234 can be read in two ways."""

    def __init__(self, sheet: Sheet, declared: str | None) -> None:
        self._sheet, self._declared = sheet, declared
        self._mark = declared or ("," if sheet.delimiter == ";" else ".")
        self._assumed: tuple[int, str] | None = None  # a cell that took `_mark` on trust
        self._contrary: tuple[int, str] | None = None  # a cell that has the other mark for certain

    def read(self, line: int, column: str, cell: str) -> float | None:
        """None for a missing value."""
        values = readings(cell)
        if not values:
            if cell.lower() in MISSING:
                return None
            raise self._sheet.error(line, f"{cell!r} in column {column!r} is not a plain number")
        if self._mark not in values:
            self._contrary = line, cell
        elif len(set(values.values())) > 1:
            if self._declared is None and (self._mark not in cell or self._sheet.delimiter not in ",;"):
                raise self._unclear(line, cell, "")
            self._assumed = line, cell
        if self._assumed and self._contrary:
            raise self._unclear(*self._assumed, ", as line {} has {!r}".format(*self._contrary))
        value = values.get(self._mark, next(iter(values.values())))
        if abs(value) > _LARGEST:
            raise self._sheet.error(line, f"{cell!r} in column {column!r} is too large")
        return value

    def _unclear(self, line: int, cell: str, evidence: str) -> Exception:
        return self._sheet.error(
            line,
            f"{cell!r} may hold a decimal mark or a thousands separator{evidence}: "
            'write every number without separators, and put decimal = "." or "," in the schema if that is not enough',
        )
