"""The server scales an overlong upload down to what an honest client could send, and tells only its operator."""

import dataclasses
import json

import pytest
import torch
from torch import nn

from fedsketch.engines import local
from fedsketch.engines.local import LocalLink
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.wire import Kind
from fedsketch.privacy.mechanisms.central import CentralNoise, Dithered
from fedsketch.settings import parse
from tests.wiring import (
    METHODS,
    ask,
    encoding_of,
    federation,
    federation_on,
    play,
    remove_norm_limits,
    roomy,
    step,
    toy_task,
    train,
)

WORKER = {"noise": "worker", "noise_multiplier": 2}
CASES = [
    *({"method": method, **roomy(method), **WORKER} for method in METHODS if method != "signum"),
    *(
        {"method": method, **roomy(method), "privacy": False, "clip_norm": 0.1}
        for method in ("pkk", "tophcs", "fedavg")
    ),
    {"method": "sketched-sgd", "compression": 2, "bits": 4, "unsketched": "bias", **WORKER},
    {"method": "random-k", "compression": 2, "unit": "client", **WORKER},
    {"compression": 2, "bits": 4, "clip_quantile": 0.5, **WORKER},
    {"compression": 2, "bits": 4, "clip_quantile": 0.5, "noise_multiplier": 2, "unit": "client"},
    {"compression": 2, "bits": 4, "privacy": False, "clip_norm": 0.1, "unit": "client"},
    {"compression": "auto", "least_bytes": 0, "bits": 8, "noise_multiplier": 2},
    {"method": "none", "noise_multiplier": 2, "unit": "client", "local_steps": 3},
    {"method": "none", "noise_multiplier": 2},
]


def aligned_task(declared=300):
    """The longest honest tables: one client holds all 300 examples, and they share one large gradient for ever."""
    x = torch.ones(300, 160)
    return dataclasses.replace(
        toy_task(),
        build_model=lambda: nn.Linear(160, 1),
        loss=lambda model, batch: 100 * model(batch[0])[:, 0],
        client_data=lambda client: (x if client == 0 else x[:0],),
        test_data=None,
        train_size=declared,
    )


def spoil(monkeypatch, change):
    """Client 0 changes every floating-point tensor of its uploads and answers."""
    encode = Clients._encode

    def spoiled(self, kind, client, tensors, phase=0):
        if client == 0 and kind in (Kind.UPLOAD, Kind.ANSWER):
            tensors = {name: change(x) if x.is_floating_point() else x for name, x in tensors.items()}
        return encode(self, kind, client, tensors, phase)

    monkeypatch.setattr(Clients, "_encode", spoiled)


def played(task, values):
    batch = {} if "unit" in values else {"batch_size": 150}
    server, clients = federation_on(task, **{"rounds": 6, "lr": 1e-3, "repeatable_noise": True} | batch | values)
    return server, play(server, LocalLink([clients]))


@pytest.mark.parametrize("values", CASES, ids=str)
def test_the_longest_honest_upload_is_left_alone_and_a_far_longer_one_is_not(values, monkeypatch):
    server, _ = played(aligned_task(declared=220), values)
    assert not server.projected
    if isinstance(encoding_of(server), Dithered) and "clip_quantile" not in values:
        return  # it holds only integers, which have a test of their own
    spoil(monkeypatch, lambda x: torch.full_like(x, 1e30))
    server, outcomes = played(aligned_task(), values)
    exchanges = 2 if values.get("method") in ("sketched-sgd", "pkk") else 1
    assert server.projected == {0: 6 * exchanges} and not server.dropped
    assert max(x.norm() for outcome in outcomes for x in outcome.total.parts.values()) < 2e4
    assert server.replica.weights.norm() < 100


def test_the_limit_is_near_the_longest_honest_upload():
    """Three times the declared examples, all on one client and all in line, are too many."""
    values = {"method": "none", "noise_multiplier": 2, "batch_size": 100}
    assert played(aligned_task(declared=100), values)[0].projected == {0: 6}


@pytest.mark.parametrize("values", [{"privacy": False, "method": "none"}, {"method": "signum", **WORKER}], ids=str)
def test_without_clipping_there_is_no_limit_and_signs_need_none(values, monkeypatch):
    spoil(monkeypatch, lambda x: 1e6 * x)
    assert not played(aligned_task(), values)[0].projected


@pytest.mark.parametrize("bits", [32, 8])
def test_projection_keeps_neighbours_within_the_clip_norm(bits, monkeypatch):
    """Tables inside the ball, on it and outside it. With dither, neighbours are paired by their rounding error."""
    monkeypatch.setattr(CentralNoise, "add_central_noise", lambda _, total, spec: total)
    values = {"method": "none", "unit": "client", "bits": bits, "noise_multiplier": 2, "repeatable_noise": True}

    def summed(table):
        server, clients = federation_on(toy_task(clients=1), **values)
        message = wire.decode(ask(server, clients)[0])
        encoding = encoding_of(server)
        sent = dataclasses.replace(message, tensors=encoding.encode(table, 0))
        return step(server, [sent.encode()]).total.parts["table"], bool(server.projected), encoding

    dither = summed(torch.zeros(163))[2].dither if bits < 32 else None
    way = torch.zeros(163)
    way[0] = 0.1 if dither is None else dither.step * (0.1 // dither.step)  # whole steps leave the error as it is
    sums, projected, _ = zip(*(summed(0.005 + n * way) for n in range(10)), strict=True)
    assert not projected[0] and projected[-1]
    assert torch.stack(sums).diff(dim=0).norm(dim=1).max() <= way.norm() * (1 + 1e-6)
    assert sums[-1].norm() == pytest.approx(float(sums[-2].norm()), rel=1e-9)


@pytest.mark.parametrize("change", [lambda x: 1e6 * x, lambda x: 1e30 * torch.randn_like(x)], ids=["1e6-fold", "1e30"])
def test_one_bad_client_no_longer_destroys_a_run(change, monkeypatch):
    values = {"unit": "client", "clients": 40, "rounds": 15, "noise_multiplier": 0.7, "repeatable_noise": True}
    spoil(monkeypatch, change)
    assert train(*federation(**values)) > 0.75
    remove_norm_limits(monkeypatch)
    assert train(*federation(**values)) < 0.5


def test_only_the_operator_is_told(tmp_path, monkeypatch, capsys, caplog):
    """Two runs have the same noisy sums, and an upload is projected in only one."""
    monkeypatch.setattr(CentralNoise, "_with_noise", lambda _, total, *rest: torch.ones_like(total))
    monkeypatch.setattr("time.perf_counter", lambda: 0.0)
    scalars, stored = [], []
    monkeypatch.setattr("fedsketch.reports.charts.Charts.add", lambda _, values, round: scalars[-1].append(values))
    for name in ("honest", "bad"):
        out = tmp_path / name
        scalars.append([])
        local.run(parse({"rounds": 4, "method": "none", "lr": 0.01, "stop_after": 2, "out": out}), toy_task())
        checkpoint = (out / "checkpoint.safetensors").read_bytes()
        local.run(parse({"resume": True, "out": out}), toy_task())
        size = int.from_bytes(checkpoint[:8], "little")
        files = {path.name: path.read_bytes() for path in out.iterdir() if "tfevents" not in path.name}
        files["run.json"] = json.loads(files["run.json"]) | {"id": "random"}
        header = json.loads(checkpoint[8 : 8 + size])
        del header["__metadata__"]["sha256"]  # safetensors writes its metadata in a random order
        stored.append((header, checkpoint[8 + size :], files))
        printed = capsys.readouterr()
        assert "scaled down" not in printed.out
        assert ("scaled down: 2 from client 0" in printed.err) == ("client 0 sent" in caplog.text) == (name == "bad")
        spoil(monkeypatch, lambda x: x + 1e6)
    assert stored[0] == stored[1] and scalars[0] == scalars[1]
