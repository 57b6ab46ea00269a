"""What the local engine reads and keeps of a large population, and the arithmetic of the two experiments."""

import copy
import dataclasses
import gc
import tracemalloc
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

from experiments.link import __main__ as link
from experiments.link import network, paper
from experiments.scale import __main__ as scale
from experiments.scale import job, on_local
from fedsketch import Task
from fedsketch.engines import local
from fedsketch.federation import wire
from fedsketch.settings import Settings
from fedsketch.tasks import models
from fedsketch.tasks.classification import cross_entropy, score

ROUNDS, COHORT = 4, 20


def run(out, clients, client_data):
    task = Task(
        build_model=lambda: nn.Linear(3, 2),
        loss=cross_entropy,
        score=score,
        client_data=client_data,
        train_size=4 * clients,
        clients=clients,
    )
    settings = Settings(
        unit="client", clients_per_round=COHORT, rounds=ROUNDS, noise_multiplier=2, compression=1, local_steps=2,
        local_batch_size=2, repeatable_noise=True, out=out,
    )  # fmt: skip
    job = local.prepare(settings, "local", task)
    link = local.link_for(job)
    local.drive(job, link)
    return job, link


def examples(client):
    return torch.full((4, 3), client % 7 / 7), torch.tensor([0, 1, 0, 1])


@pytest.mark.parametrize("clients", [COHORT, 100_000])
def test_only_the_cohorts_are_read_and_sampled_clients_are_let_go(tmp_path, clients):
    read, given = [], []

    def client_data(client):
        data = examples(client)
        read.append(client)
        given.append(weakref.ref(data[0].untyped_storage()))
        return data

    job, _link = run(tmp_path, clients, client_data)
    gc.collect()
    kept = sum(storage() is not None for storage in given)
    if clients == COHORT:  # the control: clients that are in every round are read once, and kept
        assert read == list(range(COHORT)) and kept == COHORT
    else:
        assert read == [client for round in range(ROUNDS) for client in job.server.setup.plan.cohorts.members(round)]
        assert len(read) > COHORT and kept == 0


def test_nothing_is_kept_for_each_client(tmp_path):
    def kept(clients, name):
        tracemalloc.start()
        try:
            _alive = run(tmp_path / name, clients, examples)
            gc.collect()
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    for clients in (1000, 1_000_000):  # fills the caches of the accountant and of imports
        run(tmp_path / f"warm{clients}", clients, examples)
    assert kept(1_000_000, "large") - kept(1000, "small") < 250_000  # a quarter of a byte for each


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 0), (5, 3)])
def test_a_lone_table_is_encoded_as_safetensors_does_it(shape):
    header = wire.Message(wire.Kind.UPLOAD, 1, {}).encode()
    for table in (torch.randn(shape).t(), torch.randn(*shape, 2)[..., 1], torch.randn(shape, requires_grad=True)):
        body = safetensors.torch.save({"table": table.contiguous()})
        assert wire.Message(wire.Kind.UPLOAD, 1, {"table": table}).encode() == header + body


def test_the_benchmark_uses_the_built_in_network():
    assert repr(job.network()) == repr(models.BUILDERS["fashion-mnist"]["mlp"]())


def test_the_local_engine_does_the_job_of_the_peers(tmp_path, monkeypatch):
    """Against plain federated averaging of clipped moves. A client's examples are alike, so no order matters."""
    monkeypatch.setattr(job, "COHORT", 4)
    torch.manual_seed(1)
    images = torch.randn(4, 1, 28, 28) * torch.tensor([0.001, 0.01, 1, 2])[:, None, None, None]
    tensors = images.repeat_interleave(job.EXAMPLES, 0), torch.arange(4).repeat_interleave(job.EXAMPLES)
    job.Data.save(tmp_path, *tensors, *tensors)
    data, start = job.Data(tmp_path), job.network().double()
    expected = before = nn.utils.parameters_to_vector(start.parameters()).detach()
    for client in range(4):
        model, (x, y) = copy.deepcopy(start), data.of(client)
        optimizer = torch.optim.SGD(model.parameters(), job.LOCAL_LR)
        for batch in zip(x.double().split(job.BATCH), y.split(job.BATCH), strict=True):
            optimizer.zero_grad()
            job.loss(model, *batch).backward()
            optimizer.step()
        move = nn.utils.parameters_to_vector(model.parameters()).detach() - before
        expected = expected + move * min(1, job.CLIP_NORM / move.norm()) / 4

    def error(name, **changes):
        settings = on_local.settings_for(1, "none", tmp_path / name).model_copy(update=changes)
        local.run(settings, dataclasses.replace(on_local.task_for(data, 4), test_data=None))
        weights = safetensors.torch.load_file(tmp_path / name / "model.safetensors")
        return torch.cat([weights[name].flatten() for name, _ in start.named_parameters()]) - expected

    assert error("exact", privacy=False, noise_multiplier=None).norm() < 1e-4 * (expected - before).norm()
    noise = error("noisy", repeatable_noise=True).std()
    assert noise == pytest.approx(job.NOISE_MULTIPLIER * job.CLIP_NORM / 4, rel=0.01)


def test_a_round_is_timed_after_start_up_and_only_if_it_trained():
    log = {"ends": [100 + n for n in range(10)] + [109 + n / 4 for n in range(1, 11)], "accuracies": [0.5, 0.7]}
    row = scale.figures(log, 70)
    assert (row["seconds_a_round"], row["seconds_to_first_round"]) == (0.25, 30)
    with pytest.raises(SystemExit, match="did not train"):
        scale.figures(log | {"accuracies": [0.1, 0.1]}, 70)


def test_rounds_to_a_target():
    curve = [(10, 0.5), (20, 0.85), (30, 0.84)]
    assert link.rounds_to(0.84, curve) == 20
    with pytest.raises(SystemExit, match="never reaches"):
        link.rounds_to(0.9, curve)


def test_traffic_that_missed_the_link_is_refused():
    summary = {"upload_bytes": 6000, "download_bytes": 6000}
    link.require_link_was_used({"upload_bytes_on_link": 6500, "download_bytes_on_link": 6500}, summary)
    with pytest.raises(SystemExit, match="download"):
        link.require_link_was_used({"upload_bytes_on_link": 6500, "download_bytes_on_link": 70}, summary)


def test_a_system_without_iproute2_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(network.Refused, match="ip is not installed"), network.star(2):
        pass


def test_on_paper_sampled_clients_fetch_the_weights():
    everyone, sampled = paper.extension("sketched", {"upload_bytes": 5000, "download_bytes": 7500, "parameters": 10**6})
    assert (everyone["ingress_bytes"], everyone["egress_bytes"], everyone["seconds_a_round"]) == (5e9, 7.5e9, 1)
    assert (sampled["ingress_bytes"], sampled["egress_bytes"]) == (1024 * 5000, 1024 * 4e6)
