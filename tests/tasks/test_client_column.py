"""A node whose rows name their clients must look the same to its server, whatever the names."""

import pytest

from fedsketch.config.preparation import prepare
from fedsketch.federation import wire
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.settings import parse
from tests.wiring import node_for

SCHEMA = 'label = "y"\n[columns]\nx = { range = [0, 9] }\ny = { categories = ["no", "yes"] }\n'
NEIGHBOURS = [["ann", "bo"], ["ann"], [], ["ann", "bo", "Al Smith"], ["ann", "bo", ""]]


def seen(folder, names, ledger, clients, unit="client", nodes=1):
    """Each reply but for its table, and the examples of each client."""
    for name in ("ann", "bo"):
        Ledger.create(folder / "books" / f"{name}.ledger", LedgerTerms(3, 1e-5, "example", "nobody"))
    (folder / "schema.toml").write_text(SCHEMA)
    (folder / "rows.csv").write_text("who,x,y\n" + "".join(f"{name},1,yes\n" for name in names))
    both = {"task": "csv", "schema": folder / "schema.toml"}
    own = {"data-dir": folder / "rows.csv", "client-column": "who", "ledger": folder / ledger}
    asked = {"clients": clients, "examples": 9, "unit": unit, "noise": "worker", "method": "none", "rounds": 1}
    server = prepare(parse(both | asked | {"noise-multiplier": 9}), "local").server
    node = node_for(0, nodes, both | own)
    server.open_round()
    replies = node.answer([server.start(), *server.calls(range(clients))])
    replies = tuple(x[:24] if wire.kind_of(x) == wire.Kind.UPLOAD else x for x in replies)
    return replies, node.clients and [len(node.clients.worker.query.data.of(c).batch[0]) for c in range(clients)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ledger", ["books", "books/ann.ledger"])
@pytest.mark.parametrize("clients", [1, 2, 3])
def test_no_name_decides_what_the_server_sees(tmp_path, ledger, clients):
    replies, sizes = zip(*(seen(tmp_path / str(i), x, ledger, clients) for i, x in enumerate(NEIGHBOURS)), strict=True)
    assert len(set(replies)) == 1
    taken = {("books", 2): ([1, 1], [1, 0], [0, 0], [1, 1], [1, 1]), ("books/ann.ledger", 1): ([2], [1], [0], [3], [3])}
    assert sizes == taken.get((ledger, clients), (None,) * 5)
    assert len(replies[0]) == 1 + clients * ((ledger, clients) in taken)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("clients", [1, 2, 3])
def test_one_ledger_pays_for_every_example_whatever_its_name(tmp_path, clients):
    found = [seen(tmp_path / str(i), x, "books/ann.ledger", clients, "example") for i, x in enumerate(NEIGHBOURS)]
    assert len({replies for replies, _ in found}) == 1 and len(found[0][0]) == 1 + clients
    assert [sum(sizes) for _, sizes in found] == list(map(len, NEIGHBOURS))


def test_one_ledger_is_refused_where_the_file_may_hold_other_nodes_rows(tmp_path, caplog):
    replies, sizes = seen(tmp_path, NEIGHBOURS[0], "books/ann.ledger", 2, "example", nodes=2)
    assert len(replies) == 1 and sizes is None and "give a folder with NAME.ledger" in caplog.text


def test_the_operator_is_told_of_rows_that_are_left_out(tmp_path):
    with pytest.warns(UserWarning, match="names no ledger.*1 such rows are left out"):
        seen(tmp_path, NEIGHBOURS[3], "books", 2)
