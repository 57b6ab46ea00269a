"""Shares out the rows of tables among the clients that a column names."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import torch

from fedsketch.clipping.batches import Batch
from fedsketch.tasks.folders import key
from fedsketch.tasks.request import Request
from fedsketch.tasks.tables.blocks import Block, Sheet
from fedsketch.tasks.tables.cells import category
from fedsketch.tasks.tables.reader import Reader
from fedsketch.tasks.tables.sheets import read_sheets


def clients_by_column(request: Request, reader: Reader, path: Path) -> dict[str, Batch]:
    """Each client's examples. A row that holds only a name keeps a client without any on the list."""
    column, clients = request.settings.client_column, dict[str, int]()
    assert column

    def owners(block: Block) -> np.ndarray:
        if len(nameless := block.rows_like({block.sheet.column(column): ""})):
            raise block.error(nameless[0], f"column {column!r} names no client")
        cells = block.cells(column)
        rows = np.array([clients.setdefault(category(x), len(clients)) for x in cells.texts.to_pylist()])[cells.codes]
        if key(column) != key(reader.label):
            rows[only_named(block, column)] = -1
        return rows

    sheets = read_sheets(path, [*reader.columns, column], request.settings.encoding)
    return encode_groups(reader, sheets, owners, clients)


def only_named(block: Block, column: str) -> np.ndarray:
    """The rows that hold nothing but their client's name, and so are no examples."""
    own = block.sheet.column(column)
    return block.rows_like({place: "" for place in range(len(block.columns)) if place != own})


def encode_groups(
    reader: Reader, sheets: Sequence[Sheet], owners: Callable[[Block], np.ndarray], names: Collection[str]
) -> dict[str, Batch]:
    """`owners` gives the place in `names` of each row's client, or -1 to leave the row out. It may add names."""
    found = [np.zeros(0, np.int64)]

    def select(block: Block) -> Block:
        rows = owners(block)
        found.append(rows[rows >= 0])
        return block.without(np.flatnonzero(rows < 0))

    tensors = reader.read(sheets, select)
    clients = torch.from_numpy(np.concatenate(found))
    rows = clients.argsort(stable=True).split(clients.bincount(minlength=len(names)).tolist()) if names else ()
    return {name: tuple(x[own] for x in tensors) for name, own in zip(names, rows, strict=True)}
