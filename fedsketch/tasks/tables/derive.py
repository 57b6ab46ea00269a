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
from fedsketch.settings import OF_COLUMNS, Settings, names_in
from fedsketch.tasks.folders import key
from fedsketch.tasks.tables.blocks import Block, Doubts, Sheet
from fedsketch.tasks.tables.cells import MISSING, Cells, category
from fedsketch.tasks.tables.header import matching
from fedsketch.tasks.tables.numbers import Numbers
from fedsketch.tasks.tables.totals import TOTALS, rows_that_begin_with

_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 20
_FEWEST_IDS = 50  # fewer whole numbers may all differ by chance
_UNITS = "%$€£¥ \u00a0"
_ADVICE = "leave the column out with --ignore, or write a schema"


def derive(path: Path, sheets: Sequence[Sheet], label: str, settings: Settings) -> dict[str, Any]:
    """The values of a `Schema`. Every named column is used, except those that the settings leave out."""
    tables = [blocks for sheet in sheets if (blocks := list(sheet.blocks()))]
    if not tables:
        raise FedsketchError(f"{path} holds no rows")
    for blocks in tables:
        _refuse_totals(blocks, label)
    decimal = _decimal([block for blocks in tables for block in blocks])
    readers = [(Numbers(blocks[0].sheet, decimal, Doubts()), blocks) for blocks in tables]
    header = [name for name in tables[0][0].sheet.header if name]
    codes, columns = matching(header, settings, "categorical"), dict[str, Any]()
    for name in _used(header, label, settings):
        parts = [(numbers, block, block.cells(name)) for numbers, blocks in readers for block in blocks]
        where, is_label = f"column {name!r} of {path}", key(name) == key(label)
        if is_label and settings.classes:
            columns[name] = {"categories": names_in(settings.classes)}
        elif name in codes and not is_label:
            columns[name] = _codes(where, [cells for *_, cells in parts])
        else:
            columns[name] = _described(where, name, parts, is_label, _most_classes(settings))
    return {"label": label, "decimal": decimal, "columns": columns}


def _used(header: list[str], label: str, settings: Settings) -> list[str]:
    """The label and the inputs. Columns that name clients and people are neither."""
    wanted = matching(header, settings, "columns") or header
    ignored = matching(header, settings, "ignore")
    ids = {key(name) for name in (settings.client_column, settings.person_column) if name}
    return [x for x in header if key(x) not in ids and (key(x) == key(label) or (x in wanted and x not in ignored))]


def _most_classes(settings: Settings) -> int:
    """In a label of whole numbers. Whoever describes the columns names the classes too, as with no schema."""
    return 2 if any(getattr(settings, name) for name in OF_COLUMNS) else _MOST_NUMBERED_CLASSES


def _codes(where: str, parts: list[Cells]) -> dict[str, Any]:
    """The commonest values of a column that is declared categorical. Any other counts as missing."""
    counts, names = Counter[str](), dict[str, str]()
    for cells in parts:
        for text, count in zip(cells.texts.to_pylist(), np.bincount(cells.codes).tolist(), strict=True):
            if text.lower() not in MISSING:
                counts[category(text)] += count
                names.setdefault(category(text), text)
    if not counts:
        raise FedsketchError(f"{where} is empty: {_ADVICE}")
    commonest = sorted(code for code, _ in counts.most_common(_MOST_CATEGORIES))
    return {"categories": [names[code] for code in commonest], "others": True}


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


def _described(
    where: str, name: str, parts: list[tuple[Numbers, Block, Cells]], is_label: bool, most_classes: int
) -> dict[str, Any]:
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
        return _numeric(where, values[~np.isnan(values)], is_label, most_classes)
    texts = dict.fromkeys(x for *_, cells in parts for x in cells.texts.to_pylist() if x.lower() not in MISSING)
    names = {category(text): text for text in reversed(texts)}
    if len(names) > min(_MOST_CATEGORIES, max(10, present // 2)):
        raise FedsketchError(
            f"{where} holds neither plain numbers nor a few categories, "
            f"but {len(names)} values such as {next(iter(texts))!r}: name it in --categorical, {_ADVICE}"
        )
    for merged, count in Counter(map(category, set(map(key, texts)))).items():
        if count > 1:
            problem = (
                f"{where} spells {merged} in {count} ways, which count as one: to part them, list each in a schema"
            )
            warnings.warn(problem, stacklevel=1)
    return {"categories": [names[found] for found in sorted(names)]}


def _numeric(where: str, values: np.ndarray, is_label: bool, most_classes: int) -> dict[str, Any]:
    distinct = np.unique(values)
    whole = bool((distinct == np.rint(distinct)).all())
    if is_label and whole and len(distinct) <= most_classes:
        return {"categories": [str(int(x)) for x in distinct]}
    if is_label and whole and len(distinct) <= _MOST_NUMBERED_CLASSES:
        warnings.warn(f"{where} is predicted as a number: if its values are classes, give --classes", stacklevel=1)
    if not is_label and whole and len(distinct) == len(values) >= _FEWEST_IDS:
        warnings.warn(f"{where} has another whole number in each row: if it is an id, {_ADVICE}", stacklevel=1)
    exact = values.tolist()  # sums without rounding give every machine the same schema
    return {"mean": statistics.fmean(exact), "deviation": statistics.pstdev(exact) or 1.0}
