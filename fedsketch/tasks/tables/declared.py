"""The clients of a node that has a client column and does not trust its server.

Were they the names in the rows, one row could change their number or order, or make the node refuse. So they are the
names of its ledgers. A lone node with one ledger for all gives every row to its first client.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from fedsketch.clipping.batches import Batch
from fedsketch.errors import FedsketchError
from fedsketch.federation.accounts import ledgers_in
from fedsketch.tasks.request import Request
from fedsketch.tasks.tables.blocks import Block, Doubts
from fedsketch.tasks.tables.cells import category
from fedsketch.tasks.tables.groups import encode_groups, only_named
from fedsketch.tasks.tables.reader import Reader
from fedsketch.tasks.tables.sheets import read_sheets


def declared_clients(request: Request, reader: Reader, path: Path) -> dict[str, Batch]:
    """Each client's examples. A client may have none, and rows that name no ledger are left out."""
    column, ledgers = request.settings.client_column, request.settings.ledger
    assert column and ledgers
    names, client_of = _named(ledgers, request) if ledgers.is_dir() else _numbered(request)
    clients, doubts = {name: number for number, name in enumerate(names)}, Doubts()

    def owners(block: Block) -> np.ndarray:
        cells = block.cells(column)
        found = np.array([clients.get(client_of(category(x)), -1) for x in cells.texts.to_pylist()])
        doubts.add(block, column, cells, found < 0, f"names no ledger in {ledgers}", "rows are left out")
        rows = found[cells.codes]
        rows[only_named(block, column)] = -1
        return rows

    sheets = read_sheets(path, [*reader.columns, column], request.settings.encoding)
    batches = encode_groups(reader, sheets, owners, clients)
    doubts.warn()
    return batches


def _named(ledgers: Path, request: Request) -> tuple[Iterable[str], Callable[[str], str]]:
    assert request.node and request.settings.clients
    names, (index, nodes), clients = ledgers_in(ledgers), request.node, request.settings.clients
    own = len(range(index, clients, nodes))
    if len(names) not in (own, clients if request.may_hold_all else own):
        raise FedsketchError(
            f"with a client-column the ledgers name the clients, so {ledgers} must hold a NAME.ledger for each of "
            f"this node's {own}, or for all {clients} if its own settings give that number; it holds {len(names)}"
        )
    if odd := [name for name in names if name != category(name)]:
        raise FedsketchError(f"rename {odd[0]}.ledger in {ledgers} to {category(odd[0])}.ledger")
    return names, str


def _numbered(request: Request) -> tuple[Iterable[str], Callable[[str], str]]:
    """Which of a node's clients holds an example changes neither the sum nor the example's guarantee.

    With further nodes, only the names could tell whether the file holds their rows too.
    """
    settings = request.settings
    assert request.node and settings.clients
    if request.node[1] > 1 or (settings.unit == "client" and settings.clients > 1):
        raise FedsketchError(
            "the rows would decide which clients this node has: give a folder with NAME.ledger for each client in "
            f"place of {settings.ledger}, or leave out client-column if the file holds only this node's rows"
        )
    return map(str, range(settings.clients)), lambda name: "0"
