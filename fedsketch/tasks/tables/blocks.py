"""A table of any format, as a header and a stream of blocks of rows."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from fedsketch.errors import FedsketchError
from fedsketch.tasks.folders import key
from fedsketch.tasks.limits import require_room
from fedsketch.tasks.tables.cells import Cells, as_numpy, as_text

LINES_ABOVE_HEADER = 50
MOST_COLUMNS = 100_000
Part = tuple[np.ndarray, list[pa.Array]]  # the line of each row, and an array for each column


def rows_in_a_block(width: int) -> int:
    """Enough that a call for each column costs little, and few enough to take little memory."""
    return max(256, min(2**14, 2**22 // max(width, 1)))


@dataclass(frozen=True)
class Sheet:
    name: str  # for messages
    header: list[str]
    parts: Callable[[], Iterable[Part]]  # reads the rows
    rows: int  # about how many there are
    delimiter: str | None = None  # None unless the table is text

    def __post_init__(self) -> None:
        if len(self.header) > MOST_COLUMNS:
            raise FedsketchError(f"{self.name} has {len(self.header):,} columns, and the limit is {MOST_COLUMNS:,}")

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, title in enumerate(self.header):
            places[key(title)].append(place)
        return places

    def column(self, name: str) -> int:
        places = self._places.get(key(name), [])
        if len(places) != 1:
            raise FedsketchError(f"{self.name} has {len(places)} columns named {name!r}")
        return places[0]

    def blocks(self, keep_empty: bool = False) -> Iterator["Block"]:
        """Reads the rows. Those whose cells are all empty are left out, unless `keep_empty`."""
        for lines, columns in self.parts():
            block = Block(self, lines, columns)
            if len(repeated := block.rows_like(dict(enumerate(self.header)))):
                raise block.error(repeated[0], "the header is repeated")
            if not keep_empty:
                block = block.without(block.rows_like(dict.fromkeys(range(len(columns)), "")))
            if len(block):
                yield block

    def in_memory(self) -> "Sheet":
        """The same table, which can then be gone through again without its file."""
        require_fit([self], 16 * len(self.header))
        parts = list(self.parts())
        return replace(self, parts=lambda: parts)

    def error(self, line: int, reason: str) -> FedsketchError:
        return FedsketchError(f"{self.name}, {'line' if self.delimiter else 'row'} {line}: {reason}")


@dataclass(frozen=True)
class Block:
    sheet: Sheet
    lines: np.ndarray
    columns: list[pa.Array]

    def __len__(self) -> int:
        return len(self.lines)

    def cells(self, name: str) -> Cells:
        return Cells(self.columns[self.sheet.column(name)])

    def rows_like(self, texts: dict[int, str]) -> np.ndarray:
        """The rows that have these texts in these places."""
        rows = np.arange(len(self))
        for place, text in texts.items():
            rows = rows[as_numpy(pc.equal(as_text(self.columns[place].take(rows)), text))]
            if not len(rows):
                break
        return rows

    def without(self, rows: np.ndarray) -> "Block":
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self)), rows)
        return Block(self.sheet, self.lines[kept], [column.take(kept) for column in self.columns])

    def error(self, row: int, reason: str) -> FedsketchError:
        return self.sheet.error(self.lines[row], reason)


class Doubts:
    """Gathers what the operator should look at, to warn once for each column and kind. Nothing here leaves the site."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str, str], tuple[FedsketchError, int]] = {}

    def add(self, block: Block, name: str, cells: Cells, chosen: np.ndarray, problem: str, outcome: str) -> None:
        """`chosen` is a mask of the distinct values of the column `name`."""
        if chosen.any():
            (row, text), kind = cells.first(chosen), (block.sheet.name, name, outcome)
            first, count = self._found.get(kind, (block.error(row, f"{text!r} in column {name!r} {problem}"), 0))
            self._found[kind] = first, count + int(chosen[cells.codes].sum())

    def warn(self) -> None:
        for (*_, outcome), (first, count) in self._found.items():
            warnings.warn(f"{first}; {count} such {outcome}", stacklevel=1)


def joined(parts: list[np.ndarray]) -> torch.Tensor:
    """The blocks' arrays as one contiguous tensor. The list is emptied, to free their memory."""
    whole = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    np.concatenate(parts, out=whole)
    parts.clear()
    return torch.from_numpy(whole)


def require_fit(sheets: Sequence[Sheet], bytes_in_a_row: int) -> None:
    """Refuses tables whose tensors would be too large, before their rows are read."""
    if rows := sum(sheet.rows for sheet in sheets):
        require_room(rows * bytes_in_a_row, f"about {rows:,} rows of {sheets[0].name}", "use fewer rows or columns")


def find_header(name: str, candidates: Sequence[tuple[int, list[str]]], columns: Collection[str]) -> int:
    """The place of the first candidate, a line's number and its cells, that names all the columns.

    One with a single name is more likely a title, and counts only if there is no other.
    """
    wanted = {key(column): column for column in columns}
    absent, nearest, lone = list(columns), "", None
    for place, (number, cells) in enumerate(candidates):
        titles = set(map(key, cells)) - {""}
        missing = [column for title, column in wanted.items() if title not in titles]
        if not missing and len(titles) > 1:
            return place
        if not missing and len(cells) == len(titles) == 1 and lone is None:
            lone = place
        if len(titles) > 1 and (len(missing) < len(absent) or not nearest):
            absent, nearest = missing, f"; line {number} has {', '.join(map(repr, cells[:30]))}"
    if lone is None:
        raise FedsketchError(f"{name} has no header with the columns {', '.join(map(repr, absent[:30]))}{nearest}")
    return lone


def no_rows(name: str, columns: Collection[str]) -> Sheet:
    """What a blank file holds."""
    return Sheet(name, list({key(column): column for column in columns}.values()), list, 0)
