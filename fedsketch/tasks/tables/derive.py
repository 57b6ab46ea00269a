"""Finds a schema in public rows."""

import statistics
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fedsketch.errors import FedsketchError
from fedsketch.tasks.folders import key
from fedsketch.tasks.tables.blocks import Block, Doubts, Sheet
from fedsketch.tasks.tables.cells import MISSING, Cells, category
from fedsketch.tasks.tables.numbers import Numbers
from fedsketch.tasks.tables.totals import TOTALS, rows_that_begin_with

_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 20
_FEWEST_IDS = 50  # fewer whole numbers may all differ by chance
_UNITS = "%$€£¥ \u00a0"
_ADVICE = "remove the column from this file, or write a schema"


def derive(path: Path, sheets: Sequence[Sheet], label: str, *others: str | None) -> dict[str, Any]:
    """The values of a `Schema`. Every named column is used, except the `others`, which name clients and people."""
    tables = [blocks for sheet in sheets if (blocks := list(sheet.blocks()))]
    if not tables:
        raise FedsketchError(f"{path} holds no rows")
    for blocks in tables:
        _refuse_totals(blocks, label)
    decimal = _decimal([block for blocks in tables for block in blocks])
    readers = [(Numbers(blocks[0].sheet, decimal, Doubts()), blocks) for blocks in tables]
    columns = {}
    for name in tables[0][0].sheet.header:
        if name and key(name) not in {key(other or "") for other in others}:
            parts = [(numbers, block, block.cells(name)) for numbers, blocks in readers for block in blocks]
            columns[name] = _described(f"column {name!r} of {path}", name, parts, key(name) == key(label))
    return {"label": label, "decimal": decimal, "columns": columns}


def _numbers(cells: Cells) -> np.ndarray:
    """A number for each distinct value that is one under either mark."""
    return np.fmin(cells.numbers["."], cells.numbers[","])


def _refuse_totals(blocks: list[Block], label: str) -> None:
    """A row that begins with `total` may be of that category, unless it has no label or adds up the rows above."""
    suspects = [(block, row, text) for block in blocks for row, text in rows_that_begin_with(block, TOTALS)]
    if not suspects:
        return
    lines = np.concatenate([block.lines for block in blocks])
    adds_up = np.zeros(len(lines), bool)
    for columns in zip(*(block.columns for block in blocks), strict=True):
        values = np.nan_to_num(np.concatenate([_numbers(cells)[cells.codes] for cells in map(Cells, columns)]))
        adds_up[-1] |= np.count_nonzero(values) > 2 and np.isclose(values[-1], values[:-1].sum())
    for block, row, text in suspects:
        labelled = str(block.columns[block.sheet.column(label)][row].as_py()).strip().lower() not in MISSING
        if adds_up[lines.searchsorted(block.lines[row])] or not labelled or category(text).startswith(("grand", "sub")):
            raise block.error(row, f"{text!r} looks like a row of totals: remove it")


def _decimal(blocks: list[Block]) -> str | None:
    """Semicolons suggest decimal commas, but some programs write them with points; tabs suggest nothing."""
    marks = set()
    for cells in (Cells(x) for block in blocks if block.sheet.delimiter not in (",", None) for x in block.columns):
        point, comma = np.isnan(cells.numbers["."]), np.isnan(cells.numbers[","])
        marks |= {mark for mark, only in ((".", comma & ~point), (",", point & ~comma)) if only.any()}
    return "." if marks == {"."} else None


def _described(where: str, name: str, parts: list[tuple[Numbers, Block, Cells]], is_label: bool) -> dict[str, Any]:
    present = numeric = 0
    for *_, cells in parts:
        counts, unread = np.bincount(cells.codes), np.isnan(_numbers(cells))
        present += counts[~cells.missing(unread)].sum()
        if unread.any():
            bare = Cells(pc.utf8_trim(cells.texts, _UNITS))
            unread = np.isnan(_numbers(bare))[bare.codes]
        numeric += counts[~unread].sum()
    if not present:
        raise FedsketchError(f"{where} is empty: {_ADVICE}")
    if 2 * numeric > present:
        values = np.concatenate([numbers.read(block, name, cells) for numbers, block, cells in parts])
        return _numeric(where, values[~np.isnan(values)], is_label)
    texts = dict.fromkeys(x for *_, cells in parts for x in cells.texts.to_pylist() if x.lower() not in MISSING)
    names = {category(text): text for text in reversed(texts)}
    if len(names) > min(_MOST_CATEGORIES, max(10, present // 2)):
        raise FedsketchError(
            f"{where} holds neither plain numbers nor a few categories, "
            f"but {len(names)} values such as {next(iter(texts))!r}: {_ADVICE}"
        )
    for merged, count in Counter(map(category, set(map(key, texts)))).items():
        if count > 1:
            problem = (
                f"{where} spells {merged} in {count} ways, which count as one: to part them, list each in a schema"
            )
            warnings.warn(problem, stacklevel=1)
    return {"categories": [names[found] for found in sorted(names)]}


def _numeric(where: str, values: np.ndarray, is_label: bool) -> dict[str, Any]:
    distinct = np.unique(values)
    whole = bool((distinct == np.rint(distinct)).all())
    if is_label and whole and len(distinct) <= _MOST_NUMBERED_CLASSES:
        return {"categories": [str(int(x)) for x in distinct]}
    if not is_label and whole and len(distinct) == len(values) >= _FEWEST_IDS:
        warnings.warn(f"{where} has another whole number in each row: if it is an id, {_ADVICE}", stacklevel=1)
    exact = values.tolist()  # sums without rounding give every machine the same schema
    return {"mean": statistics.fmean(exact), "deviation": statistics.pstdev(exact) or 1.0}
