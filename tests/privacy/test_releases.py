"""What a client releases: its bound, its noise, and that nothing else depends on its data."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch import nn

from fedsketch import FedsketchError, Task
from fedsketch.engines.local import LocalLink
from fedsketch.federation import wire
from fedsketch.federation.wire import Kind
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.queries.updates import Updates
from tests.wiring import (
    Recording,
    around_local_noise,
    ask,
    federation_on,
    observed_totals,
    play,
    tables_in,
    toy_task,
    with_data,
)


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
    server.replica.clip_scale = 30.0 if quantile else 1.0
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


@pytest.mark.parametrize(("quantile", "scale"), [(None, 2.0), (0.5, 1e39), (0.5, 1e-25), (0.5, math.nan)])
def test_a_client_refuses_a_clip_scale_outside_the_plan(quantile, scale):
    server, clients = federation_on(toy_task(), unit="client", compression=2, clip_quantile=quantile)
    server.replica.clip_scale = scale
    with pytest.raises(FedsketchError, match="clip norm that the plan does not allow"):
        ask(server, clients)


def test_with_a_ledger_unstable_local_steps_do_not_carry_one_client_into_another(tmp_path):
    ledger = Ledger.create(tmp_path / "a.ledger", LedgerTerms(500, 1e-5, "example", "server")).path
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


@pytest.mark.parametrize("noise", ["server", "worker", "shared"])
def test_the_count_gets_the_tables_noise(noise, monkeypatch):
    monkeypatch.setattr(Updates, "_clipped", lambda _, tables, scale: torch.zeros(len(tables), tables.shape[1] + 1))
    values = {"unit": "client", "noise": noise, "clip_quantile": 0.5, "rounds": 150, "method": "none", "lr": 1e-3}
    server, clients = federation_on(toy_task(clients=2), noise_multiplier=9, repeatable_noise=True, **values)
    totals = observed_totals(server)
    play(server, LocalLink([clients]))
    counts = [float(total["count"]) / multiplier for total, multiplier in totals]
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
        values = {
            "unit": unit,
            "noise": noise,
            "bits": bits,
            "clip_quantile": 0.5,
            "compression": "auto",
            "least_bytes": 0,
        }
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
    if (unit, noise) == ("example", "server"):  # clients share passes there, so the others' last bits may change
        for a, b in (pair for pair in changed if pair[0].client != 1):
            assert a.kind == Kind.UPLOAD and dataclasses.replace(b, tensors=a.tensors) == a
            torch.testing.assert_close(a.tensors, b.tensors, atol=1e-7, rtol=1e-5)
        changed = [pair for pair in changed if pair[0].client == 1]
    if noise != "shared":  # whose keys are new in every run
        ((a, b),) = changed
        assert (a.kind, a.client, a.tag) == (Kind.UPLOAD, 1, b.tag)
        assert {name for name in a.tensors if not torch.equal(a.tensors[name], b.tensors[name])} <= {
            "table", "table.scale", "count"
        }  # fmt: skip

    around_local_noise(monkeypatch, lambda add_noise, table, *_: add_noise(torch.zeros_like(table)))
    assert sent(None, 3) == sent(1, 3)
