"""Secret, public and cyclic cohorts, and the noise that each is accounted with."""

import dataclasses
import json

import pytest
import torch

from fedsketch import FedsketchError
from fedsketch.config.defaults import resolve
from fedsketch.config.plugins import choose
from fedsketch.config.preparation import prepare
from fedsketch.engines import local
from fedsketch.federation import wire
from fedsketch.federation.wire import Kind
from fedsketch.privacy import accounting
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.privacy.mechanisms.base import Spec
from fedsketch.privacy.plan import Plan
from fedsketch.problem.recipe import Recipe
from fedsketch.settings import parse, read_file
from tests.gaussians import assert_deviation
from tests.wiring import (
    Recording,
    federation_on,
    play,
    tables_in,
    toy_task,
    transcript,
    wide_task,
)


def test_secret_cohorts_are_poisson_and_a_node_learns_only_its_own_part():
    values = {"unit": "client", "clients_per_round": 10, "rounds": 400, "noise_multiplier": 3, "compression": 1}
    server, _ = federation_on(toy_task(clients=100), **values)
    plan = server.setup.plan
    joined = torch.zeros(400, 100)
    for round, row in enumerate(joined):
        row[plan.cohorts.members(round)] = 1
    assert joined.mean() == pytest.approx(0.1, abs=0.01)
    assert 5 < joined.sum(1).var() < 14  # a fixed size would give 0
    assert [plan.cohorts.members(t) for t in range(3)] != [plan.cohorts.members(t) for t in range(3)]
    server.open_round()
    parts = [wire.decode(server.calls(range(p, 100, 2))[0]).tensors["cohort"] for p in range(2)]
    assert [(part % 2 == p).all() for p, part in enumerate(parts)] == [True, True]


def test_an_empty_secret_cohort_is_a_round_like_any_other():
    server, clients = federation_on(
        wide_task(50), unit="client", clients_per_round=1, rounds=12, method="none", repeatable_noise=True
    )
    link = Recording([clients])
    outcomes = play(server, link)
    plan = server.setup.plan
    empty = next(round for round in range(12) if not plan.cohorts.members(round))
    assert len({(outcome.abandoned, outcome.upload, outcome.download) for outcome in outcomes}) == 1
    updates = [message for message in link.messages if wire.kind_of(message) == Kind.UPDATE]
    assert_deviation(tables_in(updates[empty : empty + 1]), plan.noise_multiplier * plan.clip_norm)


def test_public_cohorts_earn_no_amplification_and_the_server_cannot_change_them():
    values = {"unit": "client", "clients_per_round": 5, "rounds": 30, "noise_multiplier": 4, "compression": 1}
    server, clients = federation_on(toy_task(clients=50), noise="worker", cohorts="sampled", **values)
    calls = server.calls
    everyone = {"cohort": torch.arange(50)}
    server.calls = lambda held: [
        dataclasses.replace(m := wire.decode(calls(held)[0]), tensors=m.tensors | everyone).encode()
    ]
    sent = [wire.decode(message) for message in transcript(server, clients)]
    turns = torch.tensor([message.client for message in sent if message.kind == Kind.UPLOAD]).bincount()
    assert 3 < turns.max() < 15
    plan, trusting = server.setup.plan, federation_on(toy_task(clients=50), **values)[0].setup.plan
    assert plan.epsilon() == accounting.epsilon(4, 1.0, int(turns.max()), 1e-5)
    assert trusting.epsilon() < plan.epsilon() < trusting.epsilon_if_cohorts_are_seen()


@pytest.mark.parametrize("restart", [None, 3])
@pytest.mark.parametrize("bands", [2, 6])
def test_correlated_noise_is_one_gaussian_mechanism_a_cycle(bands, restart):
    """A round is hidden as by noise of deviation 1 / sqrt(its entry in the inverse covariance)."""
    plan = Plan(1 / 6, 12, 1.0, "server", 2.0, 1e-5, 0, unit="client", clients=60, cycle=6, bands=bands)
    mechanism, rows, zeros = plan.mechanism, [], torch.zeros(100_000, dtype=torch.float64)
    for round in range(12):
        if round == restart:  # a new process has other secrets
            mechanism = dataclasses.replace(plan, repeatable_seed=1).mechanism
        spec = Spec(round, cells=len(zeros), counts=0, units=10, members=10, bits=32, like=zeros, context="")
        rows.append(mechanism.add_central_noise({"table": zeros.clone()}, spec)["table"])
    noise = torch.stack(rows)
    hiding = noise.cov().inverse().diagonal().rsqrt()
    assert hiding.min() == pytest.approx(2, rel=0.01)
    assert noise.cov()[:6, 6:].abs().max() < 0.1
    assert noise[6:].sum(0).std() < 0.85 * 2 * 6**0.5
    assert plan.epsilon() == plan.epsilon_if_cohorts_are_seen() == accounting.epsilon(2.0, 1.0, 2, 1e-5)


def test_cyclic_cohorts_give_each_client_one_turn_a_cycle_under_one_hash():
    values = {"unit": "client", "cohorts": "cyclic", "clients_per_round": 3, "rounds": 7, "compression": 2}
    server, clients = federation_on(toy_task(clients=10), **values)
    sent = [wire.decode(message) for message in transcript(server, clients)]
    turns = [[m.round for m in sent if m.kind == Kind.UPLOAD and m.client == client] for client in range(10)]
    assert turns == [list(range(client % 3, 7, 3)) for client in range(10)]
    assert (server.setup.plan.bands, server.setup.plan.event(7)) == (3, (1.0, 3))
    assert len({server.replica.method.hash_seed(round) for round in range(7)}) == 3
    with pytest.raises(FedsketchError, match="bands needs server noise"):
        federation_on(toy_task(clients=10), **values, noise="worker", bands=2)


@pytest.mark.parametrize(
    ("values", "cohorts"),
    [
        ({"noise": "worker"}, "cyclic"),
        ({"noise": "shared"}, "cyclic"),
        ({"noise": "worker", "rounds": 3}, "cyclic"),
        ({"noise": "worker", "cohorts": "sampled"}, "sampled"),
        ({}, None),
        ({"noise": "worker", "privacy": False}, None),
        ({"noise": "worker", "clients": 8}, None),
        ({"noise": "worker", "clients": 8, "clients_per_round": 6}, "sampled"),  # a cycle of one round
        ({"noise": "worker", "clients": 7, "clients_per_round": 2}, "cyclic"),
        ({"noise": "shared", "clients": 7, "clients_per_round": 2}, "sampled"),  # one would be alone in its turn
        ({"noise": "shared", "clients": 2200, "clients_per_round": 900}, "sampled"),  # a turn would have 1,100
    ],
    ids=str,
)
def test_public_cohorts_take_turns_by_default_where_they_can(values, cohorts):
    asked = parse({"task": "csv", "unit": "client", "clients": 2000} | values)
    settings = resolve(asked, choose(asked), dataclasses.replace(toy_task(), recipe=Recipe(name="csv")))
    assert (settings.cohorts, settings.bands) == (cohorts, None)
    assert settings.compression == ("auto" if settings.privacy else 1)


def test_default_cohorts_need_the_noise_of_one_round_a_cycle_even_before_the_first_is_over():
    for rounds, turns in ((2, 1), (9, 3)):
        values = {
            "unit": "client",
            "noise": "worker",
            "clients_per_round": 3,
            "rounds": rounds,
            "compression": "auto",
            "least_bytes": 0,
        }
        server, clients = federation_on(toy_task(clients=12), **values)
        assert server.setup.plan.noise_multiplier == accounting.calibrate(3, 1.0, turns, 1e-5)
        assert [outcome.abandoned for outcome in play(server, Recording([clients]))] == [None] * rounds


def test_a_run_that_stored_no_cohorts_keeps_sampling_them(tmp_path):
    task, values = toy_task(clients=12), {"unit": "client", "noise": "worker", "clients-per-round": 3, "rounds": 4}
    values |= {"compression": 2, "noise-multiplier": 4}
    plan = local.run(parse(values | {"cohorts": "sampled", "out": tmp_path, "stop-after": 1}), task).server.setup.plan
    for name, setting in (("journal", '"cohorts": "sampled", '), ("settings.toml", 'cohorts = "sampled"\n')):
        stored = (tmp_path / name).read_text()
        assert setting in stored
        (tmp_path / name).write_text(stored.replace(setting, ""))
    config, resume = read_file(tmp_path / "settings.toml"), {"resume": True, "out": tmp_path}
    for asked in (config, resume, config | resume, values | resume):
        assert prepare(parse(asked), "local", task).server.setup.plan == plan
    by_hand = tmp_path / "mine.toml"
    by_hand.write_text("format = 1\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items()))
    assert (plan.cycle, prepare(parse(read_file(by_hand)), "local", task).server.setup.plan.cycle) == (None, 4)


def test_a_cycle_that_no_ledger_would_last_is_refused_before_it_spends(tmp_path):
    ledger = Ledger.create(tmp_path / "own.ledger", LedgerTerms(3, 1e-5, "example", "nobody"))
    values = {"unit": "client", "noise": "worker", "clients_per_round": 2, "noise_multiplier": 5, "ledger": ledger.path}
    server, clients = federation_on(toy_task(clients=4), rounds=40, **values)
    with pytest.raises(FedsketchError, match="would take"):
        list(clients.handle(server.start()))
    server, clients = federation_on(toy_task(clients=4), rounds=2, **values)
    assert list(clients.handle(server.start())) and ledger.statement()[0] == 0
