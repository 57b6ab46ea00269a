"""Opens a table of any format. Its rows are read when its blocks are asked for."""

from collections.abc import Collection
from pathlib import Path

from fedsketch.tasks.folders import data_files
from fedsketch.tasks.tables.blocks import Sheet, no_rows
from fedsketch.tasks.tables.delimited import read_delimited
from fedsketch.tasks.tables.json_lines import read_json_lines
from fedsketch.tasks.tables.typed import read_parquet, read_workbook

_TYPED = {".parquet": read_parquet, ".xlsx": read_workbook}
SUFFIXES = (".csv", ".tsv", *_TYPED, ".jsonl")


def read_sheet(path: Path, columns: Collection[str], encoding: str | None = None) -> Sheet:
    """The table whose header names all the columns. A blank file is a table with no rows."""
    if path.suffix.lower() == ".jsonl":
        return read_json_lines(path, columns, encoding)
    if (read := _TYPED.get(path.suffix.lower())) is None:
        return read_delimited(path, columns, encoding)
    return no_rows(str(path), columns) if path.is_file() and not path.stat().st_size else read(path, columns)


def read_sheets(path: Path, columns: Collection[str], encoding: str | None = None) -> list[Sheet]:
    """The table of a file, or of each file in a folder."""
    return [read_sheet(file, columns, encoding) for file in data_files(path, SUFFIXES)]


def column_names(path: Path, known: Collection[str] = (), encoding: str | None = None) -> list[str]:
    """The names in a file's header. A `known` name, such as the label's, tells the header from a title above it."""
    return [name for name in read_sheet(path, known, encoding).header if name]
