"""Reads tables whose cells have types: Parquet files, workbooks and pandas' data frames."""

import contextlib
import datetime
import itertools
import re
import zipfile
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import python_calamine

from fedsketch.errors import FedsketchError
from fedsketch.tasks.tables.blocks import LINES_ABOVE_HEADER, Part, Sheet, find_header, no_rows, rows_in_a_block
from fedsketch.tasks.tables.cells import DOUBTFUL

MOST_WORKBOOK_CELLS = 50_000_000
MOST_WORKBOOK_BYTES = 2**31  # unpacked
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]+)(\d+)"')


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, zipfile.BadZipFile, python_calamine.CalamineError) as error:
        raise FedsketchError(f"cannot read {path} as {kind}: {' '.join(str(error).split())}") from None


def _plain(array: pa.Array) -> pa.Array:
    """The array without its dictionary, with null for NaN, and with times in UTC."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_string_view(array.type):
        return array.cast(pa.string())
    if pa.types.is_timestamp(array.type):
        return array.cast(pa.timestamp(array.type.unit))
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float32()) if pa.types.is_float16(array.type) else array
        return pc.if_else(pc.is_nan(array), None, array)
    return array


def _text(value: Any) -> str:
    """A cell as a CSV file would hold it. The number 1.234 gains a zero, so that nobody takes it for 1234."""
    if isinstance(value, float | np.floating):
        text = str(value).removesuffix(".0")
        return text + "0" if text[-4:-3] == "." and re.match(DOUBTFUL, text) else text
    return value.isoformat() if isinstance(value, datetime.date) else str(value).encode(errors="replace").decode()


def read_parquet(path: Path, columns: Collection[str]) -> Sheet:
    with _reading(path, "Parquet"), path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file)
        header, rows = [name.strip() for name in table.schema_arrow.names], table.metadata.num_rows
    find_header(str(path), [(1, header)], columns)

    def parts() -> Iterator[Part]:
        with _reading(path, "Parquet"), path.open("rb") as file:
            done, table = 0, pyarrow.parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
            for batch in table.iter_batches(rows_in_a_block(len(header)), use_threads=False):
                yield done + 1 + np.arange(len(batch)), list(map(_plain, batch.columns))
                done += len(batch)

    return Sheet(str(path), header, parts, rows)


def read_workbook(path: Path, columns: Collection[str]) -> Sheet:
    """The one visible worksheet that has the columns. A formula counts as its last result."""
    found, problems = {}, []
    with _reading(path, "a workbook"):
        _require_small(path)
        with path.open("rb") as file, python_calamine.load_workbook(file) as book:
            visible = [x.name for x in book.sheets_metadata if x.visible == python_calamine.SheetVisibleEnum.Visible]
            pages = [page for page in map(book.get_sheet_by_name, visible) if page.start]
    for page in pages:
        head = [[_text(x).strip() for x in row] for row in itertools.islice(page.iter_rows(), LINES_ABOVE_HEADER)]
        try:
            place = find_header(str(path), list(enumerate(head, 1)), columns)
        except FedsketchError as problem:
            problems.append(problem)
        else:
            found[page.name] = Sheet(str(path), head[place], partial(_worksheet_parts, page, place + 1), page.height)
    if len(found) > 1:
        raise FedsketchError(f"{path} has tables in the worksheets {', '.join(map(repr, found))}: keep one of them")
    if problems and not found:
        raise problems[0]
    return next(iter(found.values()), no_rows(str(path), columns))


def _require_small(path: Path) -> None:
    """A worksheet is held whole, with its empty cells."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_WORKBOOK_BYTES:
            raise FedsketchError(f"{path} unpacks to more than the limit of 2 GiB: save it as CSV or Parquet")
        for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
            with archive.open(name) as member:
                extent = _EXTENT.search(member.read(4096))
            width = sum((letter - 64) * 26**i for i, letter in enumerate(extent[1][::-1])) if extent else 0
            if extent and width * int(extent[2]) > MOST_WORKBOOK_CELLS:
                raise FedsketchError(
                    f"{path} reaches to the cell {(extent[1] + extent[2]).decode()}, and the limit is "
                    f"{MOST_WORKBOOK_CELLS:,} cells: delete what lies outside the table, or save it as CSV"
                )


def _worksheet_parts(page: python_calamine.CalamineSheet, done: int) -> Iterator[Part]:
    rows = itertools.islice(page.iter_rows(), done, None)
    while block := list(itertools.islice(rows, rows_in_a_block(page.width))):
        columns = [pa.array(map(_text, column), pa.string()) for column in zip(*block, strict=True)]
        yield done + 1 + np.arange(len(block)), columns
        done += len(block)


def from_frame(frame: Any) -> Sheet:
    """A pandas DataFrame as a sheet. Its index is not a column."""
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise FedsketchError(f"a table must be a pandas DataFrame, not a {type(frame).__name__}")
    step = rows_in_a_block(len(frame.columns))

    def parts() -> Iterator[Part]:
        for start in range(0, len(frame), step):
            rows = frame.iloc[start : start + step]
            yield start + 1 + np.arange(len(rows)), [_series(column) for _, column in rows.items()]

    return Sheet("the data frame", [str(name).strip() for name in frame.columns], parts, len(frame))


def _series(column: Any) -> pa.Array:
    """Python objects are read one by one, as a type that was inferred for them would depend on all the rows."""
    if column.dtype.kind in "iufbM" or column.dtype.name in ("str", "string"):
        with contextlib.suppress(pa.ArrowException, TypeError, UnicodeError):
            array = pa.array(column)
            return _plain(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
    return pa.array(["" if gap else _text(x) for x, gap in zip(column, column.isna(), strict=True)], pa.string())
