"""Reads JSON Lines: an object on each line, whose keys are the columns."""

import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedsketch.errors import FedsketchError
from fedsketch.tasks.folders import open_text
from fedsketch.tasks.tables.blocks import Part, Sheet, find_header, no_rows, rows_in_a_block


def _records(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """With their lines' numbers. Numbers stay as they are written."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
            except (ValueError, RecursionError) as error:
                raise FedsketchError(f"{path}, line {number}: not JSON: {getattr(error, 'msg', error)}") from None
            if not isinstance(record, dict):
                raise FedsketchError(f'{path}, line {number}: each line must hold one object, as in {{"text": "Hi"}}')
            yield number, record


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # JSON can spell half of a character


def read_json_lines(path: Path, columns: Collection[str], encoding: str | None) -> Sheet:
    """All lines must have the same keys, so that no one row decides whether the table has a column."""
    keys: dict[str, None] | None = None
    rows = 0
    for number, record in _records(path, encoding):
        keys, rows = dict.fromkeys(record) if keys is None else keys, rows + 1
        if odd := sorted(record.keys() ^ keys.keys()):
            raise FedsketchError(f"{path}, line {number}: only some lines have {odd[0]!r}: give the others a null")
    if keys is None:
        return no_rows(str(path), columns)
    names, header = list(keys), [_text(name).strip() for name in keys]
    find_header(str(path), [(1, header)], columns)

    def parts() -> Iterator[Part]:
        records = _records(path, encoding)
        while block := list(itertools.islice(records, rows_in_a_block(len(names)))):
            cells = [pa.array([_text(record.get(name)) for _, record in block], pa.string()) for name in names]
            yield np.array([number for number, _ in block]), cells

    return Sheet(str(path), header, parts, rows)
