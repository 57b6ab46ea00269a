"""The client unit, shared noise, the adaptive clip norm and dither: each premise of their guarantees."""

import dataclasses
import itertools
import math
import random

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fedsketch import FedsketchError, Task
from fedsketch.distributed import make_private
from fedsketch.engines.hub import Done
from fedsketch.engines.local import LocalLink
from fedsketch.privacy import accounting
from fedsketch.privacy.dither import Dither
from fedsketch.privacy.draws import secret_draws
from fedsketch.privacy.ledger import Ledger, Terms
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.randomness import Source, keystream
from fedsketch.protocol import uploads, wire
from fedsketch.protocol.client import Clients
from fedsketch.protocol.tables import Tables
from fedsketch.protocol.wire import Kind
from tests.federation import CPU, Recording, ask, federation_on, play, tables_in, toy_task, transcript
from tests.gaussians import assert_deviation


def with_data(task, client, data):
    return dataclasses.replace(task, client_data=lambda c: data if c == client else task.client_data(c))


def wide_task(clients):
    """26,003 parameters, so that one table is a large sample of its noise."""
    model = lambda: nn.Sequential(nn.Linear(12, 1625), nn.Tanh(), nn.Linear(1625, 3))  # noqa: E731
    return dataclasses.replace(toy_task(clients=clients), build_model=model)


def test_a_clients_table_is_its_local_sgd_sketched_and_then_clipped(device):
    values = {"unit": "client", "local_steps": 3, "local_lr": 0.5, "compression": 2, "clip_norm": 0.05}
    server, clients = federation_on(toy_task(), device, **values)
    for client, table in enumerate(tables_in(ask(server, clients))):
        model = toy_task().build_model().double()
        nn.utils.vector_to_parameters(server.replica.weights.cpu().double(), model.parameters())
        before = {name: p.detach().clone() for name, p in model.named_parameters()}
        optimizer, (x, y) = torch.optim.SGD(model.parameters(), 0.5), toy_task().client_data(client)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.double()), y).backward()
            optimizer.step()
        moves = {name: before[name] - p.detach() for name, p in model.named_parameters()}
        sketch = server.replica.method.sketch(moves, 0)
        torch.testing.assert_close(table, 0.05 * sketch / sketch.norm(), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("quantile", [None, 0.5])
@pytest.mark.parametrize("size", [1e-9, 1, 1e4, 1e30, math.inf, math.nan])
@pytest.mark.parametrize("unit", ["example", "client"])
def test_table_and_count_together_stay_within_the_bound(unit, size, quantile):
    task = dataclasses.replace(toy_task(), loss=lambda model, batch: (model(batch[0]) * batch[1][:, None]).sum(1))
    units = 1 if unit == "example" else 10
    task = with_data(task, 0, (torch.randn(units, 12), torch.full((units,), size)))
    batch = {"batch_size": 30} if unit == "example" else {}
    server, clients = federation_on(task, unit=unit, compression=2, clip_quantile=quantile, **batch)
    server.steering.gain = 30.0 if quantile else 1.0
    sent = wire.decode(ask(server, clients)[0]).tensors
    assert sent.keys() == ({"table", "count"} if quantile else {"table"})
    norm = torch.cat(list(sent.values())).double().norm()
    assert norm <= 0.1 * (1 + 1e-6)
    if size in (1, 1e4):
        assert norm == pytest.approx(0.1, rel=1e-5)
    if not math.isfinite(size):
        assert norm == 0


def test_a_client_with_no_data_sends_zero_and_no_count():
    task = with_data(toy_task(), 0, (torch.zeros(0, 12), torch.zeros(0, dtype=torch.int64)))
    sent = wire.decode(ask(*federation_on(task, unit="client", compression=2, clip_quantile=0.5))[0]).tensors
    assert [bool(x.any()) for x in sent.values()] == [False, False]


@pytest.mark.parametrize(("quantile", "gain"), [(None, 2.0), (0.5, 1e39), (0.5, 1e-25), (0.5, math.nan)])
def test_a_client_refuses_a_gain_outside_the_plan(quantile, gain):
    server, clients = federation_on(toy_task(), unit="client", compression=2, clip_quantile=quantile)
    server.steering.gain = gain
    with pytest.raises(FedsketchError, match="clip norm that the plan does not allow"):
        ask(server, clients)


def test_secret_cohorts_are_not_dithered():
    with pytest.raises(FedsketchError, match="size of a secret cohort"):
        federation_on(toy_task(), unit="client", clients_per_round=2, bits=4)


def test_with_a_ledger_unstable_local_steps_do_not_carry_one_client_into_another(tmp_path):
    ledger = Ledger.create(tmp_path / "a.ledger", Terms(500, 1e-5, "example", "server")).path
    values = {"unit": "client", "local_lr": 10, "local_steps": 60, "compression": 1, "ledger": ledger}
    emptied = with_data(toy_task(clients=4), 0, (torch.zeros(0, 12), torch.zeros(0, dtype=torch.int64)))
    assert ask(*federation_on(toy_task(clients=4), **values))[1:] == ask(*federation_on(emptied, **values))[1:]


def test_an_example_that_a_loss_would_raise_on_adds_zero():
    x, y = torch.randn(6, 4), torch.ones(6, 1)
    model, tables = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), []
    for data in ((x[:5], y[:5]), (x.index_fill(0, torch.tensor(5), torch.nan), y)):
        task = Task.from_datasets(model, [torch.utils.data.TensorDataset(*data)], nn.BCELoss())
        tables.append(tables_in(ask(*federation_on(task, method="none", batch_size=len(data[0])))))
    torch.testing.assert_close(*tables, atol=1e-6, rtol=0)


@pytest.mark.parametrize("unit", ["example", "client"])
def test_the_clip_norm_settles_at_its_quantile(unit):
    """Unit i of 400 has a gradient of norm i, wherever the weights are."""
    sizes = torch.arange(1.0, 401).view(-1, 100 if unit == "example" else 1, 1)
    task = dataclasses.replace(
        toy_task(),
        build_model=lambda: nn.Linear(1, 1, bias=False),
        loss=lambda model, batch: model(batch[0])[:, 0],
        client_data=lambda client: (sizes[client],),
        test_data=None,
        train_size=400,
        clients=len(sizes),
    )
    cohort = {"batch_size" if unit == "example" else "clients_per_round": 100}
    values = {"method": "none", "rounds": 70, "clip_norm": 20, "clip_quantile": 0.7, "noise_multiplier": 1.5}
    server, clients = federation_on(task, unit=unit, repeatable_noise=True, **cohort, **values)
    norms = [outcome.figures["clipping/norm"] for outcome in play(server, LocalLink([clients]))]
    assert norms[0] < 20
    assert sum(norms[-20:]) / 20 == pytest.approx(280, rel=0.1)
    assert server.setup.plan.epsilon() == accounting.epsilon(1.5, 0.25, 70, 1e-5)


@pytest.mark.parametrize("noise", ["server", "worker", "shared"])
def test_the_count_gets_the_tables_noise(noise, monkeypatch):
    monkeypatch.setattr(Tables, "_clipped", lambda _, tables: torch.zeros(len(tables), tables.shape[1] + 1))
    values = {"unit": "client", "noise": noise, "clip_quantile": 0.5, "rounds": 150, "method": "none", "lr": 1e-3}
    server, clients = federation_on(toy_task(clients=2), noise_multiplier=9, repeatable_noise=True, **values)
    counts = []
    server.steering.observe = lambda total, multiplier: counts.append(float(total["count"]) / multiplier) or {}
    play(server, LocalLink([clients]))
    assert torch.tensor(counts).std() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("bits", [32, 4])
@pytest.mark.parametrize("noise", ["server", "worker", "shared"])
@pytest.mark.parametrize("unit", ["example", "client"])
def test_other_data_changes_nothing_that_a_client_sends_but_its_charged_release(unit, noise, bits, monkeypatch):
    """First only the release may differ. Then the release is held fixed, and no byte may."""

    def sent(changed, rounds):
        task = toy_task(changed=changed)
        if changed is not None:
            task = with_data(task, changed, tuple(x[:7] for x in task.client_data(changed)))
        values = {"unit": unit, "noise": noise, "bits": bits, "clip_quantile": 0.5, "compression": "auto"}
        batch = {"batch_size": 20} if unit == "example" else {}
        server, clients = federation_on(
            task, rounds=rounds, noise_multiplier=2, repeatable_noise=True, **batch, **values
        )
        link, seeds = Recording([clients]), itertools.count()
        monkeypatch.setattr("secrets.token_bytes", lambda count: next(seeds).to_bytes(count))
        monkeypatch.setattr("secrets.randbelow", lambda bound: next(seeds))
        play(server, link)
        return link.received

    before, after = sent(None, 1), sent(1, 1)
    assert list(map(len, before)) == list(map(len, after))
    changed = [(wire.decode(a), wire.decode(b)) for a, b in zip(before, after, strict=True) if a != b]
    if noise != "shared":  # whose keys are new in every run
        ((a, b),) = changed
        assert (a.kind, a.client, a.tag) == (Kind.UPLOAD, 1, b.tag)
        assert {name for name in a.tensors if not torch.equal(a.tensors[name], b.tensors[name])} <= {
            "table", "table.scale", "count"
        }  # fmt: skip

    leave = Plan.leave_client
    monkeypatch.setattr(Plan, "leave_client", lambda plan, table, *rest: leave(plan, torch.zeros_like(table), *rest))
    assert sent(None, 3) == sent(1, 3)


def test_secret_cohorts_are_poisson_and_a_node_learns_only_its_own_part():
    values = {"unit": "client", "clients_per_round": 10, "rounds": 400, "noise_multiplier": 3, "compression": 1}
    server, _ = federation_on(toy_task(clients=100), **values)
    plan = server.setup.plan
    joined = torch.zeros(400, 100)
    for round, row in enumerate(joined):
        row[plan.cohort(round)] = 1
    assert joined.mean() == pytest.approx(0.1, abs=0.01)
    assert 5 < joined.sum(1).var() < 14  # a fixed size would give 0
    assert [plan.cohort(t) for t in range(3)] != [plan.cohort(t) for t in range(3)]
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
    empty = next(round for round in range(12) if not plan.cohort(round))
    assert len({(outcome.abandoned, outcome.upload, outcome.download) for outcome in outcomes}) == 1
    updates = [message for message in link.messages if wire.kind_of(message) == Kind.UPDATE]
    assert_deviation(tables_in(updates[empty : empty + 1]), plan.noise_multiplier * plan.clip_norm)


def test_public_cohorts_earn_no_amplification_and_the_server_cannot_change_them():
    values = {"unit": "client", "clients_per_round": 5, "rounds": 30, "noise_multiplier": 4, "compression": 1}
    server, clients = federation_on(toy_task(clients=50), noise="worker", **values)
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
    noised, rows = plan.server_noise(), []
    for round in range(12):
        if round == restart:  # a new process has other secrets
            noised = dataclasses.replace(plan, repeatable_seed=1).server_noise()
        rows.append(noised(torch.zeros(100_000, dtype=torch.float64), round))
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


class Dropping(LocalLink):
    """Some nodes fall silent from a phase of the secure sum on."""

    def __init__(self, nodes, silent, phase):
        super().__init__(nodes)
        self.silent, self.phase, self.phases = silent, phase, set()

    def poll(self):
        for node, reply in super().poll():
            secure = not isinstance(reply, Done) and wire.kind_of(reply) == Kind.SECURE
            self.phases |= {wire.decode(reply).phase} if secure else set()
            if not (secure and node in self.silent and wire.decode(reply).phase >= self.phase):
                yield node, reply


def secure_round(monkeypatch, silent, phase, **values):
    """The server, the link, each client's noisy table, and the total that the server used."""
    task, tables, totals = wide_task(8), {}, []
    server, _ = federation_on(task, noise="shared", method="none", rounds=1, noise_multiplier=2, **values)
    leave = Plan.leave_client

    def watched(plan, table, client, *rest):
        tables[client] = table, leave(plan, table, client, *rest)
        return tables[client][1]

    monkeypatch.setattr(Plan, "leave_client", watched)
    server.steering.observe = lambda total, multiplier: totals.append(total["table"]) or {}
    link = Dropping([Clients(server.setup, task, range(p, 8, 8), CPU) for p in range(8)], silent, phase)
    (outcome,) = play(server, link)
    return server, link, outcome, tables, totals


@pytest.mark.parametrize("phase", range(4))
def test_with_two_of_eight_gone_the_secure_sum_is_the_plain_sum_and_has_all_its_noise(phase, monkeypatch):
    server, _, outcome, tables, (total,) = secure_round(monkeypatch, {2, 5}, phase, unit="client")
    grid, summed = server.setup.grid(8), [client for client in range(8) if phase == 3 or client not in (2, 5)]
    assert outcome.abandoned is None
    assert torch.equal(total, grid.decode(sum(grid.encode(tables[client][1]) for client in summed) % 2**grid.bits))
    # What is left when the colluder takes its own share away.
    others = total - sum(tables[client][0] for client in summed[1:]) - tables[summed[0]][1]
    assert_deviation(others, 2 * 0.1 * math.sqrt((len(summed) - 1) / 5))


@pytest.mark.parametrize("phase", range(3))
def test_with_three_gone_the_round_is_abandoned_before_unmasking(phase, monkeypatch):
    server, link, outcome, _, totals = secure_round(monkeypatch, {0, 2, 5}, phase, batch_size=40)
    assert "below the quorum of 6" in outcome.abandoned
    assert (totals, max(link.phases), server.replica.applied, server.replica.round) == ([], phase, 0, 1)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_dither_errs_uniformly_whatever_the_table(bits):
    dither, key = Dither(0.25, bits), bytes(range(32))
    for value in (0.0, 0.01, 0.125, -1.87):
        table = torch.full((20_001,), value)
        error = (dither.decode(dither.encode(table, key), key) - table) / 0.25
        assert stats.kstest(error.numpy() + 0.5, "uniform").pvalue > 1e-4
        without_key = (dither.encode(table, key) - (2**bits - 1) / 2) - table / 0.25
        assert stats.kstest(without_key.numpy() + 0.5, "uniform").pvalue < 1e-9
    levels = dither.encode(torch.tensor([-1e9, 1e9]).repeat(1000), key)
    assert (levels.min(), levels.max()) == (0, 2**bits - 1)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_dithered_upload_is_the_table_plus_a_little_noise_under_a_new_key(bits):
    values = {"method": "none", "batch_size": 30, "noise_multiplier": 2}
    exact = tables_in(ask(*federation_on(wide_task(3), **values)))
    server, clients = federation_on(wide_task(3), bits=bits, **values)
    sent = [wire.decode(message).tensors for message in ask(server, clients)]
    assert len({wire.unpack_bytes(tensors["key"]) for tensors in sent}) == 3
    assert sent[0]["table"].nbytes == math.ceil(26003 * bits / 8)
    errors = torch.stack([uploads.summand(server.replica, tensors)["table"] for tensors in sent]) - exact
    assert errors.sum(0).var() <= 0.025 * (2 * 0.1) ** 2
    assert errors.var() == pytest.approx(uploads.dither_for(server.setup, 26003).step ** 2 / 12, rel=0.05)


def test_auto_holds_the_real_sketch_error_near_its_share_of_the_noise():
    """The weights hardly move, so the exact clipped sum, and the error of its sketches, can be measured beside it."""
    ratios = {}
    for share in (0.02, 0.2):
        values = {"compression": "auto", "sketch_error": share, "bits": 32, "lr": 1e-9, "batch_size": 30}
        task = wide_task(3)
        server, clients = federation_on(
            task, rounds=60, noise_multiplier=0.4, delta=0.5, repeatable_noise=True, **values
        )
        link = Recording([clients])
        ratios[share] = [outcome.figures["compression/ratio"] for outcome in play(server, link)][-20:]
        sent = [message for message in link.received if wire.kind_of(message) == Kind.UPLOAD][-60:]
        exact = tables_in(ask(*federation_on(task, method="none", batch_size=30))).sum(0)
        errors = []
        for number, ratio in enumerate(ratios[share]):
            table = tables_in(sent[3 * number : 3 * number + 3]).sum(0).float()
            errors.append((server.replica.method_at(ratio).unsketch(table, 40 + number) - exact).square().mean())
        assert 0.4 * share < sum(errors) / 20 / (0.4 * 0.1) ** 2 < 1.5 * share
    assert min(ratios[0.2]) > max(ratios[0.02])


class Jittered(torch.utils.data.Dataset):
    def __init__(self, jitter):
        self.jitter = jitter

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.arange(12.0) + float(self.jitter()), index % 3


@pytest.mark.parametrize("through", ["example", "client", "make_private"])
@pytest.mark.parametrize("draw", ["none", "dropout", "torch", "numpy", "python"])
def test_dropout_and_augmentation_do_not_follow_the_processes_seeds(draw, through):
    data = Jittered({"torch": lambda: torch.rand(()), "numpy": np.random.rand, "python": random.random}.get(draw, int))
    tables = []
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        model = nn.Sequential(nn.Dropout(0.5 * (draw == "dropout")), nn.Linear(12, 3))
        task = Task.from_datasets(model, [data], nn.CrossEntropyLoss())
        if through == "make_private":
            optimizer, loader = torch.optim.SGD(model.parameters(), 1), torch.utils.data.DataLoader(data, 20)
            private = make_private(
                module=model,
                optimizer=optimizer,
                data_loader=loader,
                loss_fn=task.loss,
                max_grad_norm=1,
                epochs=1,
                target_delta=1e-5,
                noise_multiplier=1,
            )
            private.backward(next(iter(private.data_loader)))
            tables.append(private._clipped.table)
            assert optimizer.step(lambda: torch.tensor(2.0)) is None
        else:
            batch = {"batch_size": 20} if through == "example" else {}
            tables.append(tables_in(ask(*federation_on(task, method="none", unit=through, **batch))))
        assert (np.random.rand(), random.random()) == (np.random.RandomState(0).rand(), random.Random(0).random())
    # Within one client a known mask hides nothing.
    assert torch.equal(*tables) == (draw == "none" or (draw, through) == ("dropout", "client"))


def test_torchs_generator_takes_its_whole_state_from_the_secret():
    twister = np.random.MT19937()
    words = keystream(Source("a").key(), 312).view(np.uint32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    with secret_draws(Source("a")):
        assert (torch.rand(5) * 2**24).tolist() == (twister.random_raw(5) % 2**24).tolist()
