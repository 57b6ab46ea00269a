"""Reads tables that have no schema, where only the names of the columns are public.

Each cell becomes a number and a hash. Both depend on that cell and the file's delimiter alone, and no cell is refused.
A number or a date is hashed by its value, so 7, 7.0 and 07 agree, as they must once a workbook has held them. Other
text is hashed without regard to letter case and spacing. Stored models rely on these hashes, so they never change.
"""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.tasks.folders import key
from fedsketch.tasks.tables import dates
from fedsketch.tasks.tables.blocks import Block, Doubts, Sheet, joined, require_fit
from fedsketch.tasks.tables.categories import Categories
from fedsketch.tasks.tables.cells import LARGEST, MISSING, Cells, matches
from fedsketch.tasks.tables.numbers import Numbers
from fedsketch.tasks.tables.sheets import column_names, read_sheet, read_sheets
from fedsketch.tasks.tables.totals import TOTALS, rows_that_begin_with
from fedsketch.tasks.tables.typed import from_frame

__all__ = [
    "RawTable", "column_names", "from_frame", "hash_of", "labels", "person_ids", "read", "read_sheet", "read_sheets",
]  # fmt: skip
_NUMBER, _DATE = np.uint64(0x9E3779B97F4A7C15), np.uint64(0x3C6EF372FE94F82A)


@dataclass(frozen=True)
class RawTable:
    numbers: Tensor  # float32 [rows, columns]: the cell as a number, a date as days since 1970, else NaN
    hashes: Tensor  # int32 [rows, columns]: 0 for a missing cell, else from 1 to 2**31 - 1
    labels: Tensor | None  # [rows]: the class as int64, or the number as float32
    persons: Tensor | None  # int64 [rows], of either sign


def read(
    sheets: Sheet | Sequence[Sheet],
    columns: Sequence[str],
    *,
    label: str | None = None,
    classes: Sequence[str] | None = None,
    person: str | None = None,
    keep_empty: bool = False,
    lenient: bool = False,
    select: Callable[[Block], Block] = lambda block: block,
) -> RawTable:
    """Reads the columns, and any label and person, in one pass. Without `classes` the label is a number.

    A row without its label or person is refused. `keep_empty` keeps rows whose cells are all empty, for predictions.
    With `lenient`, a numeric label is read as an input is, so that none is refused.
    """
    sheets, doubts = [sheets] if isinstance(sheets, Sheet) else sheets, Doubts()
    require_fit(sheets, 8 * len(columns) + 16)
    numbers, hashes = [np.empty((0, len(columns)), np.float32)], [np.empty((0, len(columns)), np.int32)]
    targets, persons = [np.empty(0, np.float32 if classes is None else np.int64)], [np.empty(0, np.int64)]
    for sheet in sheets:
        for name in filter(None, (*columns, label, person)):
            sheet.column(name)
        read_labels = _as_inputs if lenient else partial(_numeric_labels, Numbers(sheet, None, doubts))
        labels_of: Callable[[Block, str], np.ndarray] = read_labels if classes is None else Categories(classes).labels
        block = None
        for block in filter(len, map(select, sheet.blocks(keep_empty))):
            as_numbers, as_hashes = _inputs(block, columns, doubts)
            numbers.append(as_numbers)
            hashes.append(as_hashes)
            targets += [labels_of(block, label)] if label else []
            persons += [persons_in(block, person)] if person else []
        if block:
            _warn_of_totals(block)
    doubts.warn()
    return RawTable(
        joined(numbers), joined(hashes), joined(targets) if label else None, joined(persons) if person else None
    )


def person_ids(sheets: Sheet | Sequence[Sheet], column: str) -> Tensor:
    """A 64-bit id for each row's person, the same in every file. `read` gives these too, without a second pass."""
    persons = read(sheets, [], person=column).persons
    assert persons is not None
    return persons


def labels(sheets: Sheet | Sequence[Sheet], column: str, classes: Sequence[str] | None) -> Tensor:
    """Each row's place in `classes`, or its number. `read` gives these too, without a second pass."""
    targets = read(sheets, [], label=column, classes=classes).labels
    assert targets is not None
    return targets


def hash_of(text: str) -> int:
    """The entry of `RawTable.hashes` for a cell with this text, in a file with commas."""
    return hashes_of([text])[0]


def hashes_of(texts: Sequence[str]) -> list[int]:
    cells = Cells(pa.array(texts, pa.string()))
    return _shortened(_meanings(cells, ",")[1])[cells.codes].tolist()


def _inputs(block: Block, columns: Sequence[str], doubts: Doubts) -> tuple[np.ndarray, np.ndarray]:
    numbers, hashes = (np.empty((len(columns), len(block)), kind) for kind in (np.float32, np.int32))
    for place, name in enumerate(columns):
        cells = block.cells(name)
        values, wide = _meanings(cells, block.sheet.delimiter)
        numbers[place], hashes[place] = values[cells.codes], _shortened(wide)[cells.codes]
        _note_doubts(partial(doubts.add, block, name, cells), cells, block.sheet.delimiter, values, wide)
    return numbers.T, hashes.T


def _meanings(cells: Cells, delimiter: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The number and the 64-bit hash of each distinct value. Only 1,234 depends on the delimiter."""
    point, comma = cells.numbers["."], cells.numbers[","]
    values = np.where(np.isnan(point) | ((abs(comma) < abs(point)) & (delimiter == ";")), comma, point)
    values[abs(values) > LARGEST] = np.nan
    hashes, as_text = _mixed(values, _NUMBER), np.isnan(values)
    if as_text.any():
        values[as_text] = dates.days_of(cells.texts.filter(as_text))
        hashes[as_text] = _mixed(values[as_text], _DATE)
        as_text = np.isnan(values)
    if (long := abs(values) >= 2**53).any():  # a float would drop the last digits of a long id
        as_text |= long & matches(cells.texts, r"^-?\d+$")
    hashes[as_text] = np.frombuffer(b"".join(map(_digest, cells.texts_at(as_text))), "<u8")
    return values, hashes


def _digest(text: str) -> bytes:
    text = key(text)
    return bytes(8) if text in MISSING else hashlib.blake2b(text.encode(), digest_size=8).digest()


def _mixed(values: np.ndarray, salt: np.uint64) -> np.ndarray:
    """SplitMix64's finaliser, of the bits of each value. Adding zero turns -0 into 0."""
    x = (values + 0.0).view(np.uint64) + salt
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.maximum(x ^ (x >> np.uint64(31)), np.uint64(1))


def _shortened(hashes: np.ndarray) -> np.ndarray:
    return np.maximum((hashes >> np.uint64(33)).astype(np.int32), hashes != 0)


def _note_doubts(
    note: Callable[[np.ndarray, str, str], None],
    cells: Cells,
    delimiter: str | None,
    values: np.ndarray,
    hashes: np.ndarray,
) -> None:
    point, comma = abs(cells.numbers["."]), abs(cells.numbers[","])
    if delimiter == ";":
        note(point < comma, "may hold a thousands separator", "cells are read with a decimal point")
    else:
        note(point > comma, "may hold a decimal comma", "cells are read in thousands")
    if (words := np.isnan(values) & (hashes != 0)).any():
        note(words & matches(cells.texts, dates.UNCLEAR), "is no date of the form 2024-12-31", "cells are read as text")
        _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
        note(
            (sizes[groups] > 1) & ~np.isnan(values), "is also there in another spelling", "cells count as their number"
        )


def _warn_of_totals(block: Block) -> None:
    for row, text in rows_that_begin_with(block, TOTALS):
        if row == len(block) - 1:
            warnings.warn(str(block.error(row, f"{text!r} looks like a row of totals: if so, remove it")), stacklevel=1)


def labelled(block: Block, name: str, classes: Sequence[str] | None) -> Block:
    """The rows that have a label. The operator is told of the others."""
    cells = block.cells(name)
    lacks = (
        np.isnan(_meanings(cells, block.sheet.delimiter)[0])
        if classes is None
        else Categories(classes).places(cells, True) < 0
    )
    doubts, problem = Doubts(), "is no number" if classes is None else f"is not among the classes {list(classes)}"
    doubts.add(block, name, cells, lacks, problem, "rows are left out")
    doubts.warn()
    return block.without(np.flatnonzero(lacks[cells.codes]))


def _as_inputs(block: Block, name: str) -> np.ndarray:
    cells = block.cells(name)
    return _meanings(cells, block.sheet.delimiter)[0].astype(np.float32)[cells.codes]


def _numeric_labels(numbers: Numbers, block: Block, name: str) -> np.ndarray:
    try:
        values = numbers.read(block, name, block.cells(name))
    except FedsketchError as error:
        raise FedsketchError(f"{error}. If the label has classes, list them with --classes") from None
    if np.isnan(values).any():
        raise block.error(int(np.isnan(values).argmax()), f"the label {name!r} is missing")
    return values.astype(np.float32)


def persons_in(block: Block, name: str) -> np.ndarray:
    """The 64-bit id of each row's person."""
    cells = block.cells(name)
    _, ids = _meanings(cells, None)
    if not ids.all():
        raise block.error(cells.first(ids == 0)[0], f"column {name!r} names no person")
    return ids.view(np.int64)[cells.codes]
