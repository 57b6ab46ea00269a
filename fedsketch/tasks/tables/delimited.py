"""Reads CSV files. The header alone decides the delimiter, and every cell is read as text.

Arrow splits a stretch of regular lines. It forgives a misplaced quotation mark, so any other stretch goes to Python's
strict reader, which gives the same cells for a regular line.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedsketch.errors import FedsketchError
from fedsketch.tasks.folders import not_text, open_text
from fedsketch.tasks.tables.blocks import LINES_ABOVE_HEADER, Part, Sheet, find_header, no_rows, rows_in_a_block
from fedsketch.tasks.tables.cells import as_text, matches

LONGEST_LINE = 2**24
_DELIMITERS = ",;\t|"
_CHARACTERS_IN_A_CELL = 6  # a guess, which only sizes the stretches


def read_delimited(path: Path, columns: Collection[str], encoding: str | None) -> Sheet:
    """The header is the first line that names all the columns. Titles and `sep=;` lie above it."""
    with open_text(path, encoding) as file:
        head = list(itertools.islice(_lines(file, path, encoding), 2 * LINES_ABOVE_HEADER))
        if not "".join(head).strip() and not any(map(str.strip, _lines(file, path, encoding))):
            return no_rows(str(path), columns)
    candidates = []
    for start in range(min(len(head), LINES_ABOVE_HEADER)):
        ways = [(*_first_record(head[start:], delimiter), delimiter) for delimiter in _DELIMITERS]
        ways = ways if columns else [max(ways, key=lambda way: len(way[0]))]
        candidates += [(start + length, cells, delimiter) for cells, length, delimiter in ways]
    above, header, delimiter = candidates[find_header(str(path), [x[:2] for x in candidates], columns)]
    sample = [line for line in head[above:] if line.strip(f"{delimiter} \n")] or head
    rows = path.stat().st_size * len(sample) // len("".join(sample).encode(encoding or "utf-8"))
    return Sheet(str(path), header, _Body(path, encoding, delimiter, header, above).parts, rows, delimiter)


def _lines(file: TextIO, path: Path, encoding: str | None) -> Iterator[str]:
    while line := file.readline(LONGEST_LINE + 1):
        if "\0" in line:
            raise not_text(path, encoding)
        if len(line) > LONGEST_LINE:
            raise FedsketchError(f"{path} has a line of more than {LONGEST_LINE:,} characters, which is the limit")
        yield line


def _records(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    trimmed = (line.rstrip(" \n") + "\n" for line in lines)
    return csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)


def _first_record(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """Its cells, and the number of lines that it takes."""
    try:
        cells = next(_records(lines, delimiter))
    except csv.Error:
        return [], 1
    return [cell.strip() for cell in cells], 1 + "".join(cells).count("\n")


@dataclass
class _Body:
    """The lines below the header."""

    path: Path
    encoding: str | None
    delimiter: str
    header: list[str]
    above: int

    def __post_init__(self) -> None:
        self._width = len(self.header)
        self._named = max(place for place, title in enumerate(self.header) if title) + 1

    def parts(self) -> Iterator[Part]:
        with open_text(self.path, self.encoding) as file:
            lines, done = _lines(file, self.path, self.encoding), self.above
            for _ in range(done):
                next(lines, "")
            while text := file.read(rows_in_a_block(self._width) * self._width * _CHARACTERS_IN_A_CELL):
                text = (text + next(lines, "")).removesuffix("\n") + "\n"
                if "\0" in text:
                    raise not_text(self.path, self.encoding)
                if columns := self._regular(text):
                    numbers = done + 1 + np.arange(len(columns[0]))
                    done += len(numbers)
                else:
                    numbers, columns, done = self._irregular(text.split("\n")[:-1], lines, done)
                yield numbers, columns

    def _regular(self, text: str) -> list[pa.Array] | None:
        """The columns, if each line is one row of the header's width, with quotation marks only around cells."""
        data, delimiter = text.encode(), re.escape(self.delimiter)
        pattern = rf'\A(?:(?:"(?:[^"\n]|"")*"|[^"\n{delimiter}]*)[\n{delimiter}])*\z'
        if text[0] == "\ufeff" or ('"' in text and not matches(pa.array([data]), pattern)[0]):
            return None
        names = list(map(str, range(self._width)))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        columns = [x.chunk(0) if x.num_chunks == 1 else x.combine_chunks() for x in table.columns]
        regular = (
            len(table) == np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            and all(pc.max(pc.binary_length(x)).as_py() < csv.field_size_limit() for x in columns)
            and not any(pc.max(pc.binary_length(as_text(x))).as_py() for x in columns[self._named :])
        )
        return columns if regular else None

    def _irregular(self, lines: list[str], further: Iterator[str], done: int) -> tuple[np.ndarray, list[pa.Array], int]:
        """Reads the rows that begin in `lines`, and also returns how many lines of the file are then done."""

        def all_lines() -> Iterator[str]:
            yield from lines
            for line in further:
                lines.append(line)
                yield line

        reader, cells, numbers, start = _records(all_lines(), self.delimiter), [], [], 0
        while start < len(lines):
            try:
                row = next(reader)
            except csv.Error as error:
                limit = f", or a cell has more than {csv.field_size_limit():,} characters" * ("limit" in str(error))
                raise self._error(done + start + 1, f"a quotation mark is out of place{limit}") from None
            end = reader.line_num  # type: ignore[attr-defined]
            if end > start + 1:
                self._require_one_row(lines[start:end], done + start + 1)
            if len(row) != self._width or self._named < self._width:
                row = self._fitted(row, done + start + 1)
            if row:
                cells += row
                numbers.append(done + start + 1)
            start = end
        flat = pa.array(cells, pa.string())
        columns = [flat.take(np.arange(place, len(flat), self._width)) for place in range(self._width)]
        return np.array(numbers, np.int64), columns, done + start

    def _fitted(self, row: list[str], line: int) -> list[str]:
        """The row at the header's width. A blank line is no row, unless the table has one column."""
        if not "".join(row).strip():
            return [""] * self._width if len(row) > 1 or self._width == 1 else []
        if not self._named <= len(row) <= self._width or "".join(row[self._named :]).strip():
            raise self._error(
                line,
                f"the header has {self._named} cells and this row has {len(row)}: "
                f"remove notes, and put quotation marks around a cell that holds {self.delimiter!r}",
            )
        return row + [""] * (self._width - len(row))

    def _require_one_row(self, lines: list[str], line: int) -> None:
        """Two stray quotation marks would make one cell of the rows between them, so no such cell is accepted."""
        delimiter = re.escape(self.delimiter)
        quoted = re.compile(rf'(?<![^{delimiter}]) *"(?:[^"]|"")*"(?![^{delimiter}\n])')
        # Where no space follows the row's own delimiters, one with a space after it is a text's punctuation.
        is_spaced = f"{self.delimiter} " in re.sub(r'"[^"]*"', "x", "\n".join(lines))
        between = re.compile(delimiter if is_spaced else f"{delimiter}(?! )")
        whole = [self._named <= len(between.findall(quoted.sub("", text))) + 1 <= self._width for text in lines]
        # A text that ends in a line break leaves its closing mark alone on a line. Two ditto marks would each be alone.
        alone = [re.match(rf'"{delimiter}', text) for text in (lines[0], lines[-1])]
        if self._width > 1 and (any(whole[1:-1]) or (whole[0] and whole[-1] and (alone[0] or not alone[1]))):
            raise self._error(
                line,
                f"a quotation mark joins the lines up to {line + len(lines) - 1}, which look like rows of their own: "
                "remove it, or if they are one row, save the table as a workbook or as Parquet",
            )

    def _error(self, line: int, reason: str) -> FedsketchError:
        return FedsketchError(f"{self.path}, line {line}: {reason}")
