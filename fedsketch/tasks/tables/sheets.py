"""Splits CSV files into cells. The header alone decides the delimiter, and a row never reaches past its line."""

import csv
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.tasks.folders import files_in, key, read_text

SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 50


@dataclass(frozen=True)
class Sheet:
    path: Path
    delimiter: str
    header: list[str]
    lines: list[tuple[int, str]]  # with their numbers

    def column(self, name: str) -> int:
        places = [place for place, title in enumerate(self.header) if key(title) == key(name)]
        if len(places) != 1:
            raise FedsketchError(f"{self.path} has {len(places)} columns named {name!r}")
        return places[0]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with the number of its line."""
        width = len(self.header)
        named = max(place for place, title in enumerate(self.header) if title) + 1
        for number, line in self.lines:
            cells = _cells(line, self.delimiter)
            if cells is None:
                raise self.error(number, "a quotation mark is out of place, or a cell holds a line break")
            if not any(cells):
                continue
            if not named <= len(cells) <= width or any(cells[named:]):
                raise self.error(
                    number,
                    f"the header has {named} cells and this row has {len(cells)}: "
                    f"remove notes, and put quotation marks around a cell that holds {self.delimiter!r}",
                )
            if cells[:named] == self.header[:named]:
                raise self.error(number, "the header is repeated")
            yield number, cells

    def error(self, line: int, reason: str) -> FedsketchError:
        return FedsketchError(f"{self.path}, line {line}: {reason}")


def _cells(line: str, delimiter: str) -> list[str] | None:
    try:
        cells = next(csv.reader([line.rstrip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None
    return [cell.strip() for cell in cells]


def read_sheet(path: Path, columns: Collection[str]) -> Sheet:
    """The header is the first line that names all the columns. Titles and `sep=;` lie above it.

    A blank file is a sheet with no rows.
    """
    text = read_text(path)
    if not text.strip():
        return Sheet(path, _DELIMITERS[0], list({key(name): name for name in columns}.values()), [])
    lines = list(enumerate(text.split("\n"), 1))
    absent, nearest = list(columns), ""
    for number, line in lines[:_LINES_ABOVE_HEADER]:
        for delimiter in _DELIMITERS:
            cells = _cells(line, delimiter) or []
            titles = set(map(key, cells)) - {""}
            missing = [name for name in columns if key(name) not in titles]
            if not missing and len(titles) > 1:
                return Sheet(path, delimiter, cells, lines[number:])
            if len(titles) > 1 and (len(missing) < len(absent) or not nearest):
                absent, nearest = missing, f"; line {number} has {', '.join(map(repr, cells[:30]))}"
    raise FedsketchError(f"{path} has no header with the columns {', '.join(map(repr, absent))}{nearest}")


def read_sheets(path: Path, columns: Collection[str]) -> list[Sheet]:
    """Of a file, or of each file in a folder."""
    return [read_sheet(file, columns) for file in files_in(path, SUFFIXES)]
