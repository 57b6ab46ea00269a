"""A model that is kept, sent and stored as its first weights plus a table for each hash."""

import dataclasses
import json
from collections import Counter

import pytest
import safetensors.torch
import torch
from torch import nn

import fedsketch
from fedsketch import FedsketchError
from fedsketch.cli import main
from fedsketch.commands.plan.traffic import traffic
from fedsketch.config.preparation import prepare
from fedsketch.engines.health import Baseline, DivergenceGuard
from fedsketch.engines.local import LocalLink
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.hub import Hub
from fedsketch.federation.tables import fading_rounds
from fedsketch.federation.wire import Kind
from fedsketch.problem.recipe import Recipe
from fedsketch.settings import parse, read_file
from fedsketch.sketch.quantising import dequantise
from tests.wiring import CPU, Recording, federation_on, play, replies, settings_of, toy_task

SAMPLED = {"unit": "client", "clients_per_round": 3, "rounds": 12, "compression": 8, "noise_multiplier": 1, "lr": 0.3}
HELD = SAMPLED | {"hash_rounds": 3, "momentum": 0.3, "repeatable_noise": True}
NAME = "tests.federation.test_tables:task"


def task(clients=12):
    """1,603 parameters, which is more than a small message."""
    model = lambda: nn.Sequential(nn.Linear(12, 100), nn.Tanh(), nn.Linear(100, 3))  # noqa: E731
    return dataclasses.replace(toy_task(clients=clients), build_model=model)


def one_node_each(server, data):
    return [Clients(server.setup, data, range(c, data.clients, data.clients), CPU) for c in range(data.clients)]


class Metered(LocalLink):
    """Notes what each member fetches for a round. Its start counts at its first contact."""

    def __init__(self, nodes):
        super().__init__(nodes)
        self.fetched, self._owed, self.with_weights = [], Counter(), 0

    def send(self, node, letter):
        self._owed[node] += sum(len(data) for data in letter if wire.kind_of(data) != Kind.ASK)
        self.with_weights += any(name.endswith("closed") for data in letter for name in wire.decode(data).tensors)
        if letter and wire.kind_of(letter[-1]) == Kind.ASK:
            self.fetched.append(self._owed.pop(node) + wire.size_of({"course": torch.zeros(5).double()}))
        super().send(node, letter)


@pytest.mark.parametrize("more", [{}, {"weight_decay": 0.2}, {"momentum": 0}, {"momentum": 0.6, "hash_rounds": 1}])
def test_the_tables_follow_sgd_with_momentum(more):
    server, clients = federation_on(task(), **HELD | {"table_bits": 32} | more)
    replica, settings = server.replica, settings_of(server)
    weights, gradients, hold = replica.weights.double(), [], settings.hash_rounds
    for round, outcome in enumerate(play(server, LocalLink([clients]))):
        gradients.append(replica.method.unsketch(dequantise(wire.decode(outcome.update).tensors)["table"], round))
        lives = [n for n in range(round + 1) if round < (n // hold + 1) * hold + fading_rounds(settings.momentum)]
        velocity = sum(settings.momentum ** (round - n) * gradients[n].double() for n in lives)
        lr = settings.lr * (1 - round / settings.rounds)
        weights = weights * (1 - lr * settings.weight_decay) - lr * velocity
    torch.testing.assert_close(replica.weights.double(), weights, atol=1e-6, rtol=1e-5)
    assert replica.tables.first_open > 0 and torch.equal(clients.replica.weights, replica.weights)


def test_rounding_errors_do_not_pile_up_in_a_table():
    server, clients = federation_on(task(), **HELD | {"hash_rounds": 12, "table_bits": 4})
    play(server, LocalLink([clients]))
    rounded, exact = server.replica.tables.rounded[0], server.replica.state["0.table"]
    assert 0 < (dequantise(rounded)["table"] - exact).abs().max() <= 0.501 * rounded["table.scale"].max()


@pytest.mark.parametrize(
    "more",
    [
        {"table_bits": 4, "weight_decay": 0.1},
        {"noise": "worker", "cohorts": "sampled", "method": "fedavg", "local_steps": 2},
        {"noise": "shared", "clients_per_round": 4, "rounds": 5, "hash_rounds": 2},
        {"cohorts": "cyclic"},
    ],
)
def test_a_node_is_sent_tables_only_when_it_is_a_member_and_has_the_servers_very_weights(more):
    data = task()
    server, _ = federation_on(data, **HELD | more)
    link = Metered(nodes := one_node_each(server, data))
    hub = Hub(server, link)
    hub.wait_for_quorum(everyone=True)
    for _ in range(server.setup.plan.rounds):
        before, versions = server.replica.weights.clone(), [node.replica.version for node in nodes]
        present = hub.play_round().total.present
        assert all(torch.equal(nodes[client].replica.weights, before) for client in present)
        assert all(node.replica.version == versions[c] for c, node in enumerate(nodes) if c not in present)
    hub.share_model()
    assert all(torch.equal(node.replica.weights, server.replica.weights) for node in nodes)
    assert not server.dropped and not link.with_weights


LARGER = {"compression": 2.5, "table_bits": 32, "hash_rounds": 1, "momentum": 0}  # three tables outweigh the weights


@pytest.mark.parametrize(
    ("more", "margin"), [({"rounds": 18}, 0.05), (LARGER, 0.06), ({"cohorts": "cyclic", "bands": 1}, 0.03)]
)
def test_the_meter_and_the_plan_give_the_bytes_that_members_really_fetch(more, margin):
    data = task(clients=60)
    server, _ = federation_on(data, **HELD | {"clients_per_round": 10, "hash_rounds": 2, "table_bits": 16} | more)
    planned, link = traffic(server).download, Metered(one_node_each(server, data))
    hub = Hub(server, link)
    hub.wait_for_quorum(everyone=True)
    outcomes = [hub.play_round() for _ in range(server.setup.plan.rounds)]
    assert sum(outcome.download for outcome in outcomes) / len(outcomes) == pytest.approx(planned)
    expected = sum(outcome.download * len(outcome.total.present) for outcome in outcomes)
    assert sum(link.fetched) == pytest.approx(expected, rel=margin)
    assert bool(link.with_weights) == (more is LARGER) and not server.dropped
    as_if_never_away = len(link.fetched) * server.catch_up._open_tables(server.setup.plan.rounds - 1)
    assert sum(link.fetched) > (1 + 3 * margin) * as_if_never_away


def test_the_meter_does_not_depend_on_who_was_in_a_secret_cohort():
    values, seen = HELD | {"repeatable_noise": False}, []
    for _ in range(2):
        server, clients = federation_on(task(), **values)
        outcomes = play(server, LocalLink([clients]))
        seen.append(([x.total.present for x in outcomes], [(x.upload, x.download, x.abandoned) for x in outcomes]))
    assert seen[0][0] != seen[1][0] and seen[0][1] == seen[1][1]


def test_a_node_with_other_first_weights_is_sent_the_weights_once_and_loses_no_round():
    data = task()
    server, _ = federation_on(data, **HELD)
    other = Clients(dataclasses.replace(server.setup, seed=5), data, range(data.clients), CPU)
    link = Metered([other])
    assert not any(outcome.abandoned for outcome in play(server, link))
    assert link.with_weights == 1 and not server.dropped and torch.equal(other.replica.weights, server.replica.weights)


def test_a_users_own_first_weights_are_sent_and_counted_and_a_node_gives_away_nothing_of_its_own():
    own = dataclasses.replace(task(), recipe=Recipe())
    (server, clients), (built_in, built_in_clients) = (federation_on(data, **HELD) for data in (own, task()))
    guess = wire.decode(server.start())  # the node's very weights, which a built-in task's node confirms
    guess.tensors.pop("replica.tables.closed")
    assert "other_weights" in wire.decode(*replies(clients, guess.encode())).tensors
    assert "other_weights" not in wire.decode(*replies(built_in_clients, built_in.start())).tensors
    link = Metered([clients])
    first, usual = play(server, link)[0], play(built_in, LocalLink([built_in_clients]))[0]
    assert first.download - usual.download == pytest.approx(server.replica.weights.nbytes, rel=0.02)
    assert (
        link.with_weights == 1 and not server.dropped and torch.equal(clients.replica.weights, server.replica.weights)
    )


def test_a_node_that_keeps_only_its_exported_state_stays_in_step():
    data = task()
    server, clients = federation_on(data, **HELD | {"weight_decay": 0.1})

    class Forgetful(LocalLink):
        def send(self, node, letter):
            if clients.is_in_step:
                state = safetensors.torch.save({name: x.clone() for name, x in self.clients[0].export().items()})
                self.clients[0] = Clients(server.setup, data, clients.held, CPU)
                self.clients[0].restore(safetensors.torch.load(state))
            super().send(node, letter)

    play(server, link := Forgetful([clients]))
    assert not server.dropped and torch.equal(link.clients[0].replica.weights, server.replica.weights)


def test_all_clients_follow_the_open_tables_and_a_stages_result():
    data = dataclasses.replace(task(clients=3), test_data=None)
    values = {"rounds": 6, "compression": 8, "hash_rounds": 2, "momentum": 0.2, "holdout": 0.3, "noise_multiplier": 1}
    server, clients = federation_on(data, **values)
    planned, link = traffic(server).download, Recording([clients])
    hub = Hub(server, link)
    hub.wait_for_quorum()
    metered = sum(hub.play_round().download for _ in range(6))
    hub.play_round(0)
    hub.share_model()
    sent = [
        data for data in link.messages if wire.kind_of(data) in (Kind.ASK, Kind.UPDATE) and wire.decode(data).round < 6
    ]
    assert sum(map(len, sent)) == pytest.approx(metered, rel=0.01) and metered == pytest.approx(6 * planned)
    assert clients.is_in_step and clients.replica.version == server.replica.version == 7


def test_going_back_to_good_weights_takes_their_tables_along():
    data = task()
    server, clients = federation_on(data, **HELD | {"rounds": 16, "lr": 0.01})
    guard = DivergenceGuard(server, Baseline(server, dataclasses.replace(data, test_data=None)), print)
    hub = Hub(server, LocalLink([clients]))
    hub.wait_for_quorum()
    seen = []
    for _ in range(13):
        hub.play_round()
        guard.check()
        seen.append(server.replica.weights.clone())
    good = seen[9]
    assert guard.roll_back() == 10 and torch.equal(server.replica.tables.weights(), good)
    server.replica.round = 13  # as the journal has it
    play(server, LocalLink([clients]))
    assert not server.dropped and torch.equal(clients.replica.weights, server.replica.weights)
    assert (server.replica.weights - good).norm() < 0.01 * good.norm()


def run(out, **values):
    fedsketch.train(task(), out=out, quiet=True, device="cpu", **values)
    return out


def weights_in(out):
    return safetensors.torch.load_file(out / "model.safetensors")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("tables") / "run", **HELD)


def test_a_resumed_run_ends_with_the_same_tables_and_bytes(finished, tmp_path):
    run(tmp_path, **HELD, stop_after=7)
    run(tmp_path, **HELD, resume=True)
    for name in ("model.safetensors", "tables.safetensors"):
        ours, theirs = (safetensors.torch.load_file(out / name) for out in (tmp_path, finished))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert len({json.loads((out / "summary.json").read_text())["download_bytes"] for out in (tmp_path, finished)}) == 1


def test_the_model_is_rebuilt_from_its_tables_alone(finished, tmp_path):
    tables = finished / "tables.safetensors"
    assert tables.stat().st_size < (finished / "model.safetensors").stat().st_size / 2
    assert main(["rebuild", str(tables), str(tmp_path), "--task", NAME]) == 0
    torch.testing.assert_close(weights_in(tmp_path), weights_in(finished), rtol=0, atol=0)
    assert main(["evaluate", str(tmp_path)]) == 0


def _with_setting(name, value):
    def edit(tensors, metadata):
        setup = json.loads(metadata["setup"])
        metadata["setup"] = json.dumps(setup | {"settings": setup["settings"] | {name: value}})

    return edit


@pytest.mark.parametrize(
    ("edit", "flags", "words"),
    [
        (lambda *_: None, [], "name its task"),
        (_with_setting("task", "theirs:code"), [], "if you trust it, give it as --task"),
        (_with_setting("method", "theirs:Code"), ["--task", NAME], "built-in method"),
        (_with_setting("compression", 9), ["--task", NAME], "do not fit"),
        (lambda tensors, _: tensors["replica.tables.table"].neg_(), ["--task", NAME], "do not give the run's model"),
        (lambda tensors, _: tensors["replica.tables.numbers"].add_(99), ["--task", NAME], "do not fit"),
        (lambda tensors, _: tensors.pop("replica.fingerprint"), ["--task", NAME], "damaged"),
        (lambda tensors, _: tensors.update({"replica.stage.7.x": torch.ones(1)}), ["--task", NAME], "damaged"),
        (lambda _, metadata: metadata.update(format="2"), [], "in format 2"),
        (lambda _, metadata: metadata.pop("setup"), [], "does not hold a run's tables"),
    ],
)
def test_tables_that_cannot_be_trusted_or_read_leave_nothing(finished, tmp_path, capsys, edit, flags, words):
    with safetensors.safe_open(finished / "tables.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load((finished / "tables.safetensors").read_bytes())
    edit(tensors, metadata)
    safetensors.torch.save_file(tensors, tmp_path / "theirs", metadata)
    assert main(["rebuild", str(tmp_path / "theirs"), str(tmp_path / "out"), *flags]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_node_refuses_tables_of_another_form():
    server, clients = federation_on(task(), **HELD)
    replies(clients, server.start())
    tables = clients.replica.tables.example()
    with pytest.raises(FedsketchError, match="do not fit"):
        replies(clients, wire.Message(Kind.UPDATE, 0, tables | {"table": tables["table"][:, 1:]}).encode())


def resolved(data=None, **values):
    settings = prepare(parse({"device": "cpu", **values}), "local", data or task()).settings
    return settings.hash_rounds, settings.table_bits


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, (6, 8)),  # two tables have a quarter of the model's cells
        ({"compression": 16}, (3, 8)),
        ({"compression": 32, "rounds": 200}, (29, 8)),  # while the momentum fades
        ({"compression": 32, "rounds": 200, "momentum": 0}, (25, 8)),
        ({"compression": 32}, (3, 8)),
        ({"bits": 32}, (6, 32)),
        ({"cohorts": "cyclic", "compression": 16}, (4, 8)),
        ({"hash_rounds": 1}, (1, None)),
        ({"clients_per_round": 12}, (None, None)),
        ({"clients_per_round": 12, "table_bits": 4}, (6, 4)),
        ({"compression": 1}, (1, None)),
        ({"compression": "auto"}, (1, None)),
        ({"top_k": 5}, (1, None)),
        ({"optimizer": "adam"}, (1, None)),
        ({"optimizer": "adam", "hash_rounds": 4}, (4, None)),
        ({"compression": 2, "hash_rounds": 2, "bits": 32}, (2, None)),
    ],
)
def test_tables_are_the_default_where_they_save_bytes(more, expected):
    assert resolved(**SAMPLED | more) == expected


def test_a_small_model_and_a_run_that_was_stored_without_a_hold_keep_a_new_hash_in_each_round(tmp_path):
    assert resolved(toy_task(clients=12), **SAMPLED | {"compression": 2}) == (1, None)
    lines = prepare(parse(SAMPLED), "local", task()).outline.toml.splitlines()
    (tmp_path / "old.toml").write_text("\n".join(x for x in lines if not x.startswith(("hash-rounds", "table-bits"))))
    assert resolved(**read_file(tmp_path / "old.toml")) == (1, None)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"table_bits": 8, "optimizer": "yogi"}, "optimizer sgd"),
        ({"table_bits": 8, "top_k": 5}, "linear in its tables"),
        ({"table_bits": 8, "compression": "auto"}, "one size"),
        ({"table_bits": 32, "compression": 2, "hash_rounds": 2}, "no smaller than the weights"),
        ({"hash_rounds": 2, "method": "fetchsgd", "compression": 2}, "no effect"),
    ],
)
def test_tables_that_cannot_work_are_refused(more, words):
    with pytest.raises(FedsketchError, match=words):
        resolved(**SAMPLED | more)
