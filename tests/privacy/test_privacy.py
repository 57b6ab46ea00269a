"""The premises of the plan's claim: the bound, the sampling, the noise and the accounting."""

import collections
import dataclasses
import math
import traceback
import types

import pytest
import torch
from scipy import optimize, stats
from torch import nn

from fedsketch import Clipper, FedsketchError
from fedsketch.clipping.model import layout_of
from fedsketch.clipping.strict import StrictClipper
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.privacy import accounting
from fedsketch.privacy.mechanisms.base import Bounded
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.randomness import Source, keystream
from fedsketch.queries.data import ClientData
from fedsketch.reports.statement import privacy_statement, rounded_up
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.tasks import load_task
from tests.gaussians import assert_deviation
from tests.wiring import (
    CPU,
    METHODS,
    around_local_noise,
    ask,
    federation,
    federation_on,
    node_for,
    replies,
    roomy,
    settings_of,
    setup_for,
    start_with,
    step,
    tables_in,
    toy_task,
    transcript,
    with_data,
)

PLAN = Plan(sample_rate=0.1, rounds=10, clip_norm=1.0, noise="worker", noise_multiplier=1.0, delta=1e-5)


@pytest.mark.parametrize("noise", ["server", "worker"])
@pytest.mark.parametrize("method", ["fresh", "none", "fetchsgd", "true-topk"])
def test_the_noise_really_added_has_the_accounted_deviation(noise, method):
    """All examples join, so a run without noise gives the exact tables to subtract."""
    common = {
        "clients": 3,
        "batch-size": 1437,
        "rounds": 1,
        "clip-norm": 0.7,
        "method": method,
        "compression": 1,
    }
    server, clients = federation(**common, noise=noise, epsilon=2)
    exact_server, exact_clients = federation(**common, privacy=False)
    exact = tables_in(ask(exact_server, exact_clients))
    uploads = ask(server, clients)
    seen = []
    broadcast = server.replica.method.broadcast
    server.replica.method.broadcast = lambda mean, *rest: broadcast(seen.append(mean["table"].clone()) or mean, *rest)
    step(server, uploads)
    by_workers, by_server = tables_in(uploads) - exact, 1437 * seen[0].double() - tables_in(uploads).sum(0)
    deviation = server.setup.plan.noise_multiplier * 0.7
    assert accounting.epsilon(deviation / 0.7, 1.0, 1, 1e-5) == pytest.approx(2, rel=1e-3)
    if noise == "worker":
        for added in by_workers:
            assert_deviation(added, deviation)
        assert_deviation(by_workers.sum(0), deviation * 3**0.5)  # the clients' draws are independent
    else:
        assert_deviation(by_server, deviation)
    assert (by_server if noise == "worker" else by_workers).abs().max() < 1e-3


@pytest.mark.parametrize("rows", [1, 5])
def test_an_example_aligned_with_the_hash_moves_the_table_by_at_most_the_bound(device, rows):
    def loss(model, batch):  # its gradient is the outer product of the example's two vectors
        return (model(batch[0]) * batch[1]).sum(1)

    model, bound = nn.Linear(256, 128, bias=False).to(device), 0.5
    sketch = FactoredSketch(layout_of(model, 32, rows), seed=4)
    x, g = torch.ones(256), torch.ones(128)
    for _ in range(30):  # power iteration towards the outer product that the sketch stretches most
        stretched = sketch.unsketch(sketch.sketch({"weight": g.outer(x)}))["weight"]
        g = nn.functional.normalize(stretched @ x, dim=0)
        x = nn.functional.normalize(stretched.T @ g, dim=0)
    assert sketch.sketch({"weight": bound * g.outer(x)}).norm() > 3 * bound  # clipping the gradient would not do

    clipper = Clipper(model, loss, bound, compression=32, rows=rows)
    others = torch.randn(20, 256), torch.randn(20, 128)
    without = clipper([part.to(device) for part in others], seed=4).table
    for size in (bound, 1e3, 1e15):
        batch = [torch.cat([part, new[None]]).to(device) for part, new in zip(others, (size * x, g), strict=True)]
        assert (clipper(batch, seed=4).table - without).norm() == pytest.approx(bound, rel=1e-5)


def test_a_table_whose_squares_underflow_is_still_clipped():
    clipper = Clipper(nn.Conv2d(1, 2, 2), lambda m, b: 1e-25 * m(b[0]).sum((1, 2, 3)), 1e-30)
    assert clipper((torch.randn(1, 1, 6, 6),)).table.double().norm() <= 1e-30


def test_products_that_cancel_cannot_hide_an_example_from_its_norm():
    clipper = Clipper(nn.Linear(64, 64, bias=False), lambda m, b: (m(b[0]) * b[1]).sum((1, 2)), 1.0)
    for _ in range(50):
        x, g = 1e3 * torch.randn(64), torch.randn(64)
        batch = torch.stack([x, x + 0.1 * torch.randn(64)])[None], torch.stack([g, -g])[None]
        assert clipper(batch).table.norm() <= 1.001


@pytest.mark.parametrize(
    ("method", "unsketched"),
    [("fresh", None), ("fetchsgd", None), ("fetchsgd", "*.bias"), ("none", None), ("true-topk", "*.bias")],
)
def test_one_more_example_moves_a_real_upload_by_at_most_the_bound(method, unsketched):
    server, _ = federation(method=method, unsketched=unsketched, clients=1, **{"batch-size": 1437})
    task = load_task(settings_of(server))
    x, y = task.client_data(0)
    uploads = []
    for data in ((x[:40], y[:40]), (torch.cat([x[:40], 100 * x[40:41]]), y[:41])):
        neighbour = dataclasses.replace(task, client_data=lambda _, data=data: data)
        uploads += ask(server, Clients(server.setup, neighbour, range(1), CPU))
    first, second = tables_in(uploads)
    assert len(uploads[0]) == len(uploads[1])
    assert 0 < (first - second).norm() <= server.setup.plan.clip_norm * (1 + 1e-5)


def test_a_client_with_no_examples_still_sends_its_noise():
    server, _ = federation(method="none", noise="worker", clients=1)
    task = dataclasses.replace(
        load_task(settings_of(server)), client_data=lambda _: (torch.zeros(0, 64), torch.zeros(0))
    )
    uploads = ask(server, Clients(server.setup, task, range(1), CPU))
    assert_deviation(tables_in(uploads), server.setup.plan.noise_multiplier * server.setup.plan.clip_norm)


SERVER_NOISE_COVERS = {"aimed", "fresh", "fetchsgd", "none", "true-topk"}


def private_toy(method, task=None, **values):
    batch = {} if values.get("unit") == "client" else {"batch-size": 15}
    values = {"rounds": 3, **batch, "noise-multiplier": 2, "repeatable-noise": True, **values}
    return federation_on(task or toy_task(), method=method, **roomy(method), **values)


@pytest.mark.parametrize("noise", ["server", "worker", "shared", None])
@pytest.mark.parametrize("unit", ["example", "client", "sampled client"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_unit_and_noise_mode_runs_with_a_finite_epsilon_or_is_refused(method, unit, noise):
    covered = method in SERVER_NOISE_COVERS or (method == "fedavg" and unit != "example")
    cohort = {"clients-per-round": 4} if unit == "sampled client" else {}
    values = {"task": toy_task(clients=6), "unit": unit.split()[-1], "noise": noise, **cohort}
    if noise in ("server", "shared") and not covered:
        if method == "fedavg":  # the plan refuses its default of several steps, and the method's rule even one
            with pytest.raises(FedsketchError, match="each local step needs its own noise: use --noise worker"):
                private_toy(method, **values)
            values["local_steps"] = 1
        with pytest.raises(FedsketchError, match=f"{method}, whose workers would .+: use --noise worker"):
            private_toy(method, **values)
        return
    if cohort and not covered:
        with pytest.raises(FedsketchError, match="sampled clients keep no state"):
            private_toy(method, **values)
        return
    server, clients = private_toy(method, **values)
    sent = [wire.decode(message) for message in transcript(server, clients)]
    plan = server.setup.plan
    assert plan.noise == (noise or ("server" if covered else "worker"))
    assert server.replica.applied >= 2 and torch.equal(server.replica.weights, clients.replica.weights)
    event = (0.25, 12 if method == "fedavg" else 3) if unit == "example" else (1.0, 3)
    if cohort and plan.noise == "server":
        event = (4 / 6, 3)
    elif cohort:
        turns = {(m.client, m.round) for m in sent if m.kind in (wire.Kind.UPLOAD, wire.Kind.SECURE)}
        event = (1.0, max(collections.Counter(client for client, _ in turns).values()))
    assert plan.epsilon() == accounting.epsilon(2, *event, 1e-5) < math.inf
    assert plan.epsilon_against_server() == (None if plan.noise == "server" else plan.epsilon())


def test_a_client_refuses_a_plan_that_its_method_rules_out():
    server, node = private_toy("signum")[0], node_for(0, 1, {}, toy_task())
    with pytest.raises(FedsketchError, match="cannot be accounted"):
        node.join(start_with(server, server.setup.text.replace('"worker"', '"server"')))
    server = private_toy("fedavg")[0]
    with pytest.raises(FedsketchError, match="disagree"):
        node.join(start_with(server, server.setup.text.replace('"local_steps": 4', '"local_steps": 1')))


@pytest.mark.parametrize("method", METHODS)
def test_under_worker_noise_messages_depend_on_examples_only_through_the_charged_tables(method, monkeypatch):
    """With the noisy tables held fixed, other examples must give the very same bytes."""

    def run(seed):
        return transcript(*private_toy(method, toy_task(seed), noise="worker", bits=8))

    assert run(0) != run(1)
    charged, plan = [], private_toy(method, noise="worker")[0].setup.plan

    def noise_alone(add_noise, table, client, step):
        assert table.norm() <= 10 * plan.clip_norm * 1.001
        charged.append((client, step))
        return add_noise(0 * table.abs())

    around_local_noise(monkeypatch, noise_alone)
    first = run(0)
    assert sorted(charged) == [(client, step) for client in range(3) for step in range(plan.steps)]
    assert run(1) == first


@pytest.mark.parametrize("method", sorted(SERVER_NOISE_COVERS))
def test_before_server_noise_a_table_travels_as_it_is_and_no_request_is_answered(method):
    server, clients = private_toy(method, **{"batch-size": 30})
    for round in range(3):
        uploads = ask(server, clients)
        clipper = clients.worker.query.clipper(clients.replica.method.folding)
        exact = clipper(toy_task().client_data(0), clients.replica.method.hash_seed(round)).table
        assert wire.decode(uploads[0]).tensors.keys() == {"table"}
        torch.testing.assert_close(wire.decode(uploads[0]).tensors["table"], exact, atol=1e-7, rtol=0)
        with pytest.raises(FedsketchError, match="does not make"):
            replies(clients, wire.Message(wire.Kind.REQUEST, round, {"index": torch.tensor([0])}).encode())
        assert replies(clients, wire.Message(wire.Kind.SAVE, round, {}).encode()) == []
        step(server, uploads)


def test_each_local_step_has_its_own_noise_and_epsilon_counts_them_all(monkeypatch):
    server, clients = federation(method="fedavg", clients=1, rounds=1, **{"batch-size": 144, "local-steps": 5})
    plan = server.setup.plan
    assert (
        accounting.epsilon(plan.noise_multiplier, 144 / 1437, 5, 1e-5) == plan.epsilon() == pytest.approx(3, rel=0.01)
    )
    monkeypatch.setattr(
        StrictClipper, "__call__", lambda *_: types.SimpleNamespace(table=torch.zeros(19210), norms=torch.ones(1))
    )
    assert_deviation(tables_in(ask(server, clients)), 5**0.5 * plan.noise_multiplier * plan.clip_norm)


def test_a_model_with_batch_norm_is_refused_before_anything_is_sent():
    with pytest.raises(FedsketchError, match="BatchNorm1d"):
        federation_on(dataclasses.replace(toy_task(), build_model=lambda: nn.BatchNorm1d(12)))


def test_settings_that_disagree_with_the_plan_are_refused():
    server, _ = federation()
    with pytest.raises(FedsketchError, match="disagree"):
        setup_for(settings_of(server).model_copy(update={"clip_norm": 5.0}), server.setup.plan)


def test_the_cause_of_a_clients_failure_stays_in_its_own_log(caplog, monkeypatch):
    server, clients = federation(clients=1)
    monkeypatch.setattr(Clipper, "__call__", lambda _, batch, seed: {}[f"a batch of {len(batch[0])}"])
    with pytest.raises(FedsketchError, match="client 0 failed") as error:
        ask(server, clients)
    assert "a batch of" in caplog.text
    assert "a batch of" not in "".join(traceback.format_exception(error.value))


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore:divide by zero")
@pytest.mark.parametrize(
    ("target", "rate", "rounds"),
    [(3, 2048 / 60000, 1172), (3, 0.25, 100), (1, 0.001, 5000), (8, 0.01, 2000), (0.5, 1, 3)],
)
def test_calibrated_epsilon_agrees_with_opacus(target, rate, rounds):
    accountant = pytest.importorskip("opacus.accountants").PRVAccountant()
    multiplier = accounting.calibrate(target, rate, rounds, 1e-5)
    ours = accounting.epsilon(multiplier, rate, rounds, 1e-5)
    assert 0.998 * target <= ours <= target
    accountant.history = [(multiplier, rate, rounds)]
    assert ours == pytest.approx(accountant.get_epsilon(1e-5, eps_error=0.004 * target), rel=0.01)


@pytest.mark.parametrize(
    ("multiplier", "rounds", "delta"),
    [(1, 1, 1e-5), (0.5, 100, 1e-5), (300, 50_000, 1e-10), (30, 1000, 1e-10), (1000, 5, 1e-5)],
)
def test_epsilon_is_just_above_the_exact_one_where_that_is_known(multiplier, rounds, delta):
    """Without sampling the rounds add up to one Gaussian mechanism, whose curve has a closed form."""
    mu = math.sqrt(rounds) / multiplier

    def excess(e):
        return stats.norm.cdf(mu / 2 - e / mu) - math.exp(e + stats.norm.logcdf(-mu / 2 - e / mu)) - delta

    exact = optimize.brentq(excess, 0, 1e5)
    assert exact <= accounting.epsilon(multiplier, 1.0, rounds, delta) <= 1.01 * exact


def test_the_stream_is_chacha20():
    assert keystream(bytes(32), 2).tobytes().hex() == "76b8e0ada0f13d90405d6ae55386bd28"  # RFC 8439, A.1


def noise_of(plan, client, step):
    return plan.mechanism.add_local_noise(Bounded(torch.zeros(50_001)), client, step)


def test_secret_draws_never_repeat_and_ignore_every_seed():
    draws = []
    for _ in range(3):
        torch.manual_seed(0)
        draws.append(noise_of(PLAN, 0, 0))
    assert_deviation(torch.stack(draws).sum(0), 3**0.5)
    data = ClientData(with_data(toy_task(), 0, (torch.arange(1000),)), PLAN, CPU)
    assert not torch.equal(data.sample(0, 0, 0).batch[0], data.sample(0, 0, 0).batch[0])


def test_repeatable_draws_repeat_but_differ_between_clients_and_rounds():
    plan = dataclasses.replace(PLAN, repeatable_seed=0)
    assert torch.equal(noise_of(plan, 1, 2), noise_of(plan, 1, 2))
    assert_deviation(sum(noise_of(plan, c, r) for c in (0, 1) for r in (0, 1)), 2)


def test_sampling_is_poisson_at_the_planned_rate():
    joined = torch.zeros(4000, 200)
    for round, row in enumerate(joined):
        row[Source(str(round)).poisson_sample(200, 0.1)] = 1
    assert joined.mean(0).tolist() == pytest.approx([0.1] * 200, abs=0.02)
    assert joined.mean() == pytest.approx(0.1, rel=0.01)
    assert joined.sum(1).var() == pytest.approx(200 * 0.1 * 0.9, rel=0.1)  # a fixed batch size would give 0


@pytest.mark.parametrize(
    "change",
    [
        {"clip_norm": None},
        {"clip_norm": math.inf},
        {"clip_norm": 1e-32},
        {"noise_multiplier": 0},
        {"delta": 0},
        {"sample_rate": 1.5},
        {"local_steps": 0},
        {"local_steps": 2, "noise": "server"},
    ],
)
def test_a_plan_that_cannot_be_accounted_is_refused(change):
    with pytest.raises(FedsketchError):
        dataclasses.replace(PLAN, **change)


@pytest.mark.parametrize(
    ("change", "words", "against_server"),
    [
        ({}, "holds against the server", True),
        ({}, "fixed which client holds", True),
        ({"noise": "server"}, "server is trusted", False),
        ({"repeatable_seed": 0}, "void", True),
        ({"noise": None}, "Privacy: none", False),
        ({"local_steps": 3}, "each of 30 steps", True),
        ({"noise": "shared", "clients": 8, "quorum": 0.75}, "needed 75% of its clients", True),
        ({"unit": "client", "clients": 50}, "cohorts are public", True),
        ({"unit": "client", "clients": 50, "noise": "server"}, "learns which clients took part", False),
        ({"delta": 0.01}, "it is weak", True),
    ],
)
def test_the_statement_names_what_holds(change, words, against_server):
    plan = dataclasses.replace(PLAN, **change)
    assert words in " ".join(privacy_statement(plan, 1000))
    assert plan.epsilon_against_server() == (plan.epsilon() if against_server else None)


@pytest.mark.parametrize("epsilon", [2.9991, 0.00004, 1234.5641, 123456.7])
def test_a_printed_epsilon_is_never_below_the_bound(epsilon):
    assert epsilon <= float(rounded_up(epsilon)) <= epsilon + 0.001
