"""Measures how long tables take to load, and in how much memory.

    python -m experiments.reading_speed --rows 100000 1000000 --columns 20

A third of the columns are decimals that nearly all differ, a third whole numbers and a third categories, with some
cells missing. Each reading has a process of its own. Times are CPU seconds, and `pandas.read_csv` is the peer.
"""

import argparse
import itertools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import tomli_w

import fedsketch
from fedsketch.tasks.tables import raw

_WORDS = ["north", "south", "east"]


def write(path: Path, rows: int, columns: int, decimals: bool = False) -> None:
    """Writes a table whose first column is its label, and its schema beside it."""
    random, table, schema = np.random.default_rng(0), {}, {}
    for place in range(columns):
        kinds: list[tuple[Callable[[], Any], dict[str, Any]]] = [
            (lambda: pa.array(_WORDS).take(random.integers(3, size=rows)), {"categories": _WORDS}),
            (lambda: random.normal(50, 10, rows).round(4), {"mean": 50, "deviation": 10}),
            (lambda: pa.array(random.integers(100, size=rows), mask=random.random(rows) < 0.05), {"range": [0, 99]}),
        ]
        make, schema[f"c{place}"] = kinds[min(place, 1) if decimals else place % 3]
        table[f"c{place}"] = make()
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(pa.table(table), path)
    path.with_suffix(".toml").write_text(tomli_w.dumps({"label": "c0", "columns": schema}))


def with_schema(path: Path) -> int:
    task = fedsketch.load_task("csv", data_dir=path, schema=path.with_suffix(".toml"))
    return sum(x.nbytes for x in task.client_data(0))


def without_schema(path: Path) -> int:
    label, *names = raw.column_names(path)
    table = raw.read(raw.read_sheet(path, [label, *names]), names, label=label, classes=_WORDS)
    return table.numbers.nbytes + table.hashes.nbytes


def with_pandas(path: Path) -> int:
    return int((pandas.read_csv if path.suffix == ".csv" else pandas.read_parquet)(path).memory_usage().sum())


def measure(read: Callable[[Path], int], path: Path, small: Path) -> tuple[float, int, int]:
    """CPU seconds, bytes of the result, and the rise in peak memory. Reading `small` first loads the libraries."""
    read(small)
    before, start = psutil.Process().memory_info().rss, time.process_time()
    size = read(path)
    return time.process_time() - start, size, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--columns", type=int, nargs="+", default=[20])
    parser.add_argument("--formats", nargs="+", choices=["csv", "parquet"], default=["csv", "parquet"])
    parser.add_argument("--decimals", action="store_true", help="make every input a decimal")
    options = parser.parse_args()
    print("| Format | Rows | Columns | Reader | Seconds | Result, MB | Peak / result |\n" + "|---" * 7 + "|")
    for kind, rows, columns in itertools.product(options.formats, options.rows, options.columns):
        with tempfile.TemporaryDirectory() as folder:
            path, small = Path(folder, f"table.{kind}"), Path(folder, f"small.{kind}")
            alone(write, path, rows, columns, options.decimals)
            alone(write, small, 100, 3)
            for read in (with_schema, without_schema, with_pandas):
                seconds, size, peak = alone(measure, read, path, small)
                figures = f"{seconds:.2f} | {size / 1e6:.0f} | {peak / size:.1f}"
                print(f"| {kind} | {rows:,} | {columns} | {read.__name__} | {figures} |", flush=True)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function in a new process, whose peak of memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    main()
