"""`fedsketch predict`: a finished run's predictions, as CSV."""

import csv
import io
import re
import sys
from pathlib import Path

import numpy as np

from fedsketch.errors import FedsketchError
from fedsketch.federation.checkpoints import write_whole
from fedsketch.prediction import load
from fedsketch.prediction.predictor import Columns
from fedsketch.settings import names_in
from fedsketch.tasks.folders import require_usable

_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
# A spreadsheet may also split a line at semicolons or tabs, and then sees more cells than there are.
_FORMULA = re.compile(r"(^|[;\t\n])(?=[\s\"\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def _as_plain_text(text: str) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first. Numbers are left alone."""
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text.replace("\r", "\n"))


def _cells(column: np.ndarray) -> list[str]:
    if column.dtype != object:
        return [f"{value:.9g}" for value in column.tolist()]
    plain = {text: _as_plain_text(text) for text in set(column)}
    return [plain[text] for text in column]


def _as_csv(columns: Columns) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_as_plain_text, columns))
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    return text.getvalue().encode(errors="backslashreplace")


def _require_writable(out: Path, data: Path) -> None:
    require_usable(out)
    if out.exists() and out.samefile(data):
        raise FedsketchError(f"{out} is the input, which is never overwritten: choose another --out")
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise FedsketchError(f"predict writes CSV, so --out must be a file that ends in .csv, not {out}")


def main(run: Path, data: Path, out: Path | None = None, keep: str = "", encoding: str | None = None) -> None:
    data, out = data.expanduser(), out and out.expanduser()
    require_usable(data)
    if not data.exists():
        raise FedsketchError(f"{data} does not exist")
    if out:
        _require_writable(out, data)
    columns = load(run).columns(data, names_in(keep), encoding)
    if out is None:
        sys.stdout.buffer.write(_as_csv(columns))
        return
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, _as_csv(columns))
    except OSError as error:
        raise FedsketchError(f"cannot write {out}: {error.strerror or error}") from None
    print(f"Predictions for {len(columns['prediction']):,} rows are in {out}")
