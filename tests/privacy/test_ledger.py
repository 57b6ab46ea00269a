import contextlib
import dataclasses
import json
import math
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsketch import FedsketchError
from fedsketch.engines import local
from fedsketch.federation import wire
from fedsketch.federation.accounts import Accounts
from fedsketch.federation.clients import hello
from fedsketch.privacy import accounting
from fedsketch.privacy.ledger import Ledger, LedgerTerms, Release
from fedsketch.queries.data import ClientData
from fedsketch.settings import parse
from tests.wiring import ask, federation_on, node_for, replies, start_with, toy_task, transcript

RUN = {"rounds": 4, "batch-size": 15, "compression": 2, "noise": "worker"}
REFUSAL = hello(range(0, 0, 3), refusal="the node's check of the run failed, and the cause is in its own log")


@pytest.fixture
def make(tmp_path):
    def make(epsilon=5, unit="example", trust="nobody", name="a"):
        return Ledger.create(tmp_path / f"{name}.ledger", LedgerTerms(epsilon, 1e-5, unit, trust))

    return make


def test_spending_adds_up_across_runs_and_a_run_that_does_not_fit_leaves_nothing(make, tmp_path):
    ledger = make()
    for out in "ab":
        local.run(parse({**RUN, "epsilon": 3, "ledger": ledger.path, "out": tmp_path / out}), toy_task())
    spent, (release,) = Ledger(ledger.path).statement()
    assert (release.rate, release.steps) == (0.5, 8) and 0.6 < spent < 1
    with pytest.raises(FedsketchError, match="its limit is 5"):
        local.run(parse({**RUN, "epsilon": 3, "ledger": ledger.path, "out": tmp_path / "c"}), toy_task())
    assert not (tmp_path / "c").exists() and ledger.statement()[0] == spent


def test_a_resumed_run_cannot_forget_its_ledger(make, tmp_path):
    ledger, out = make(), tmp_path / "out"
    local.run(parse({**RUN, "ledger": ledger.path, "out": out, "stop-after": 1}), toy_task())
    with pytest.raises(FedsketchError, match="give --ledger again"):
        local.run(parse({"resume": True, "out": out}), toy_task())
    local.run(parse({"resume": True, "out": out, "ledger": ledger.path}), toy_task())
    assert ledger.statement()[1][0].steps == 4


def test_the_charge_is_on_disk_before_the_table_is_made(make, monkeypatch):
    ledger, seen, sample = make(), [], ClientData.sample
    monkeypatch.setattr(
        ClientData, "sample", lambda *args: seen.append(Ledger(ledger.path).statement()[1][0].steps) or sample(*args)
    )
    transcript(*federation_on(toy_task(), **RUN, method="fedavg", local_steps=2, ledger=ledger.path))
    assert seen == [steps for steps in (2, 4, 6, 8) for _ in range(6)]


def test_a_server_that_starts_again_and_again_gets_no_more_than_the_limit(make):
    """It calls each run's last round, which always seems to fit when the run starts."""
    ledger, answered = make(), 0
    server, _ = federation_on(toy_task(), **RUN, noise_multiplier=2)
    server.replica.round = 3
    nodes = [node_for(0, 1, {"ledger": ledger.path}, toy_task()) for _ in range(25)]
    for node in nodes:
        list(node.answer([server.start()]))
    server.open_round()
    for node in nodes:
        answered += len(list(node.answer(server.calls(range(3))))) // 3
    assert 5 < answered == ledger.statement()[1][0].steps < 25
    assert 4 < accounting.epsilon(2, 0.5, answered, 1e-5) <= 5


def test_the_server_never_names_a_ledger(make):
    server, _ = federation_on(toy_task(), **RUN, ledger=make().path)
    assert b"ledger" not in server.start()


@pytest.mark.parametrize(
    ("terms", "values", "words"),
    [
        ({}, {"noise": "server"}, "does not trust the server"),
        ({"trust": "secure-sum"}, {"noise": "server"}, "does not trust the server"),
        ({"trust": "server"}, {"privacy": False}, "only in private runs"),
        ({"trust": "server"}, {"repeatable-noise": True}, "secret noise"),
        ({"unit": "client"}, {}, "as a whole"),
        ({}, {"epsilon": 6}, "its limit is 5"),
        ({}, {"epsilon": 5, "delta": 0.1}, "its limit is 5"),
    ],
)
def test_a_ledger_refuses_what_it_cannot_pay_for_and_only_its_log_says_why(make, caplog, terms, values, words):
    server, _ = federation_on(toy_task(), **RUN | values)
    node = node_for(0, 3, {"ledger": make(**terms).path}, toy_task())
    server.open_round()
    (reply,) = node.answer([server.start(), *server.calls(range(3))])
    assert reply == REFUSAL and words in caplog.text
    with contextlib.suppress(FedsketchError):  # and asking all the same gets nothing
        assert wire.Kind.UPLOAD not in map(wire.kind_of, node.answer(server.calls(range(3))))


@pytest.mark.parametrize(
    ("terms", "values", "release"),
    [
        ({}, {"noise": "shared"}, Release(8 / math.sqrt(5), 0.5, 1)),
        ({"trust": "secure-sum"}, {"noise": "shared"}, Release(8, 0.5, 1)),
        ({"trust": "server"}, {"noise": "server"}, Release(8, 0.5, 1)),
        ({}, {"unit": "client", "batch-size": None}, Release(4, 1, 1)),
    ],
)
def test_only_trusted_noise_is_counted(make, terms, values, release):
    ledger = make(**terms)
    ask(
        *federation_on(toy_task(clients=8), **RUN | {"batch-size": 40} | values, noise_multiplier=8, ledger=ledger.path)
    )
    assert ledger.statement()[1] == [release]


def test_each_client_has_its_own_ledger_and_stops_at_its_own_limit(make, tmp_path):
    values = {"unit": "client", "clients_per_round": 2, "rounds": 30, "compression": 2, "noise_multiplier": 4}
    task = dataclasses.replace(toy_task(), client_name="abc".__getitem__)
    ledgers = [make(limit, "client", "server", name) for limit, name in ((1.7, "a"), (20, "b"))]
    with pytest.raises(FedsketchError, match=r"no c\.ledger"):
        federation_on(task, **values, ledger=tmp_path)
    with pytest.raises(FedsketchError, match="cannot be shared"):
        federation_on(task, **values, ledger=ledgers[1].path)
    ledgers.append(make(20, "client", "server", "c"))
    sent = [wire.decode(message) for message in transcript(*federation_on(task, **values, ledger=tmp_path))]
    turns = [sum(m.kind == wire.Kind.UPLOAD and m.client == client for m in sent) for client in range(3)]
    assert [ledger.statement()[1] for ledger in ledgers] == [[Release(4, 1, count)] for count in turns]
    assert turns[0] == 3 < min(turns[1:])


@given(st.floats(0.5, 12), st.floats(0.7, 8), st.sampled_from([0.01, 0.3, 1.0]))
def test_a_full_ledger_is_within_its_limit_by_the_tighter_accountant(tmp_path_factory, limit, multiplier, rate):
    ledger, steps = (
        Ledger.create(tmp_path_factory.mktemp("l") / "a.ledger", LedgerTerms(limit, 1e-5, "example", "nobody")),
        0,
    )
    for power in reversed(range(0, 13, 2)):
        steps += 2**power * bool(ledger.charge(Release(multiplier, rate, 2**power)))
    assert accounting.epsilon(multiplier, rate, steps, 1e-5) <= limit


def test_a_ledger_is_never_replaced_and_other_files_are_not_taken_for_one(make, tmp_path):
    ledger = make()
    with pytest.raises(FedsketchError, match="File exists"):
        make(epsilon=50)
    assert Ledger(ledger.path).terms.epsilon == 5
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("epsilon = 5" * 20)
    with contextlib.closing(sqlite3.connect(ledger.path)) as db:
        db.execute("PRAGMA user_version=3")
    for path in (tmp_path / "empty", tmp_path / "text", ledger.path):
        with pytest.raises(FedsketchError, match=r"in format 1|not a database"):
            Ledger(path)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("absent", "there is no ledger"),
        ("text", "not a database"),
        ("no terms", "NoneType"),
        ("folder", "no Jane Doe.ledger"),
        ("shared", "cannot be shared"),
        ("vanishes", "cannot use the ledger"),
    ],
)
def test_trouble_with_a_ledger_tells_the_server_nothing_even_if_it_guesses_the_path(make, caplog, fault, words):
    path = make(unit="client" if fault == "shared" else "example").path
    if fault == "absent":
        path.unlink()
    elif fault == "text":
        path.write_text("epsilon = 5" * 20)
    elif fault == "no terms":
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            db.execute("DELETE FROM terms")
    elif fault == "folder":
        path = path.parent
    task = dataclasses.replace(toy_task(clients=6), client_name=lambda _: "Jane Doe")
    server, _ = federation_on(task, **RUN)
    setup = json.loads(server.setup.text)
    setup["settings"] |= {"ledger": str(path), "engine": "local"}
    start = start_with(server, json.dumps(setup))
    node = node_for(0, 3, {"ledger": path}, task)
    answers = list(node.answer([start.encode()]))
    if fault == "vanishes":
        path.unlink()
        server.open_round()
        answers = list(node.answer(server.calls(range(6))))
    assert answers == [REFUSAL] and words in caplog.text


def test_a_round_opens_only_the_ledgers_of_its_cohort(make, tmp_path, monkeypatch):
    for client in range(6):
        make(name=client)
    task, opened, open_ledger = dataclasses.replace(toy_task(clients=6), client_name=str), [], Ledger.__init__
    server, _ = federation_on(task, **RUN)
    monkeypatch.setattr(Ledger, "__init__", lambda self, path: opened.append(path.stem) or open_ledger(self, path))
    assert Accounts(tmp_path, server.setup.plan, range(6), str).charge([4], 1) == [4] and opened == ["4"]


def test_a_ledger_that_vanishes_stops_the_client(make):
    server, clients = federation_on(toy_task(), **RUN, ledger=(path := make().path))
    replies(clients, server.start())
    path.unlink()
    with pytest.raises(FedsketchError, match="cannot use the ledger"):
        ask(server, clients)
