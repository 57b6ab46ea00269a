"""The clients of a node that has a client column and does not trust its server.

Were they the names in the rows, one row could change their number or order, or make the node refuse. So they are the
names of its ledgers. A lone node with one ledger for all gives every row to its first client.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.federation.accounts import ledgers_in
from fedsketch.tasks.request import Request
from fedsketch.tasks.tables.cells import category
from fedsketch.tasks.tables.schema import Schema
from fedsketch.tasks.tables.sheets import Sheet, read_sheets


def declared_clients(request: Request, schema: Schema, path: Path) -> dict[str, list[Sheet]]:
    """Each client's rows. A client may have none, and rows that name no ledger are left out."""
    column, ledgers = request.settings.client_column, request.settings.ledger
    assert column and ledgers
    names, client_of = _named(ledgers, request) if ledgers.is_dir() else _numbered(request)
    clients: dict[str, list[Sheet]] = {name: [] for name in names}
    for sheet in read_sheets(path, [*schema.columns, column]):
        place, texts, lines = sheet.column(column), dict(sheet.lines), defaultdict(list)
        for line, cells in sheet.rows():
            if any(cells[:place] + cells[place + 1 :]):  # a name alone is no example
                lines[client_of(category(cells[place]))].append((line, texts[line]))
        for name in lines.keys() & clients.keys():
            clients[name].append(replace(sheet, lines=lines.pop(name)))
        if left_out := sorted(line for own in lines.values() for line, _ in own):
            problem = sheet.error(left_out[0], f"column {column!r} names no ledger in {ledgers}")
            warnings.warn(f"{problem}; {len(left_out)} such rows are left out", stacklevel=1)
    return clients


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
