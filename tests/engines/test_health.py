"""A run that has blown up stops early and resumes well, and one that learns nothing says so."""

import dataclasses
import json
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedsketch import FedsketchError, Task
from fedsketch.cli import main
from fedsketch.engines import local
from fedsketch.engines.local import LocalLink
from fedsketch.federation.evidence import Evidence, Tally
from fedsketch.federation.hub import Hub
from fedsketch.privacy.mechanisms.base import Noised
from fedsketch.settings import parse
from tests.processes import rounds_begun
from tests.wiring import federation_on, toy_task, wide_task

RUN = {
    "rounds": 40,
    "noise_multiplier": 1.5,
    "repeatable_noise": True,
    "device": "cpu",
    "compression": 1,
    "eval_every": 100,
}
NO_PRIVACY = {"privacy": False, "noise_multiplier": None}


def learnable(tested=True, clients=4):
    """The label is the largest of the first three inputs."""
    x = torch.randn(1200, 12, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].argmax(1)
    return dataclasses.replace(
        toy_task(clients=clients),
        client_data=lambda client: (x[client:1000:clients], y[client:1000:clients]),
        test_data=(x[1000:], y[1000:]) if tested else None,
        train_size=1000,
    )


def without_gradient(task):
    anchor = torch.zeros((), requires_grad=True)
    return dataclasses.replace(task, loss=lambda model, batch: anchor + 0 * model(batch[0]).sum(1).detach())


def run(task, out, **values):
    local.run(parse({**values, "out": out}), task)


def accuracy(out):
    task = learnable()
    model = task.build_model()
    model.load_state_dict(load_file(out / "model.safetensors"))
    return float(task.score(model, task.test_data)["accuracy"].float().mean())


@pytest.mark.parametrize(
    ("tested", "values"),
    [
        (True, {"lr": 1e4}),
        (True, {"lr": 1e6, "noise": "worker", "method": "pkk", "compression": 2}),
        (True, {"lr": 1e3, "unit": "client"}),
        (True, {"lr": 1e3, **NO_PRIVACY}),
        (True, {"lr": 1e39}),
        (False, {"lr": 1e6, "noise": "shared"}),
        (False, {"lr": 1e20, "compression": "auto", "least_bytes": 0, "clip_quantile": 0.5}),
        (False, {"lr": 1e6, **NO_PRIVACY}),
        (False, {"lr": 3000, "weight_decay": 1e-3}),
    ],
    ids=str,
)
def test_a_run_that_blows_up_stops_early_and_learns_when_it_is_resumed(tmp_path, tested, values):
    task = learnable(tested, 40 if "unit" in values else 4)
    with pytest.raises(FedsketchError, match=r"lower the learning rate.*--resume --lr(, from the first|. No round)"):
        run(task, tmp_path, **RUN | values, checkpoint_every=1)
    assert rounds_begun(tmp_path) <= 4
    run(task, tmp_path, resume=True, lr=0.1 if "privacy" in values else 3)
    assert accuracy(tmp_path) > 0.8


def test_a_rate_that_is_refused_leaves_the_checkpoint_alone(tmp_path):
    task, checkpoint = learnable(True), tmp_path / "checkpoint.safetensors"
    run(task, tmp_path, **RUN, stop_after=3)
    before = checkpoint.read_bytes()
    with pytest.raises(FedsketchError, match="No round was spent"):
        run(task, tmp_path, resume=True, lr=1e39)
    assert checkpoint.read_bytes() == before and rounds_begun(tmp_path) == 3


def test_the_command_fails_after_one_round(tmp_path, capsys):
    assert main(["run", "--lr=1e20", f"--out={tmp_path}"]) == 2
    assert rounds_begun(tmp_path) == 1 and "having spent epsilon 0." in capsys.readouterr().err


@pytest.mark.parametrize("tested", [True, False])
def test_a_late_blow_up_keeps_what_was_learned(tmp_path, tested):
    run(learnable(tested), tmp_path, **RUN, lr=1, stop_after=35)
    before = load_file(tmp_path / "checkpoint.safetensors")["replica.weights"]
    with pytest.raises(FedsketchError, match="from the weights of round 35"):
        run(learnable(tested), tmp_path, resume=True, lr=1e8)
    assert torch.equal(load_file(tmp_path / "checkpoint.safetensors")["replica.weights"], before)
    run(learnable(tested), tmp_path, resume=True, lr=1e-9)
    assert accuracy(tmp_path) > 0.8 and json.loads((tmp_path / "summary.json").read_text())["updates"] == 39


def test_without_a_test_set_doubtful_growth_draws_one_warning(tmp_path, capsys):
    run(learnable(tested=False), tmp_path, **RUN, lr=1000)
    assert capsys.readouterr().err.count("no test loss to show whether that is right") == 1


@pytest.mark.parametrize("tested", [True, False])
@pytest.mark.parametrize(("hidden", "unit", "lr"), [(False, 1e6, 3e5), (True, 1e4, 60)])
def test_weights_may_grow_as_far_as_the_targets_need(tmp_path, tested, hidden, unit, lr):
    x = torch.randn(1000, 4)
    data = torch.utils.data.TensorDataset(x, unit * x.sum(1, keepdim=True))
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)) if hidden else nn.Linear(4, 1)
    if not hidden:
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    task = Task.from_datasets(model, [data], nn.MSELoss(), data if tested else None)
    run(task, tmp_path, **RUN | {"rounds": 80}, lr=lr, batch_size=200)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert nn.functional.mse_loss(model(x), data.tensors[1]) < 0.05 * data.tensors[1].var()
    assert nn.utils.parameters_to_vector(model.parameters()).norm() > 100


@pytest.mark.parametrize(
    ("tested", "values"),
    [
        (False, {}),
        (False, {"noise": "worker", "bits": 4}),
        (False, {"method": "signum", "compression": None}),
        (True, {"method": "signum", "compression": None}),
        (True, {"method": "local-topk", "compression": 2}),
        (False, NO_PRIVACY),
    ],
    ids=str,
)
def test_a_healthy_run_draws_no_warning_even_when_it_is_resumed_late(tmp_path, capsys, tested, values):
    run(learnable(tested), tmp_path, **RUN | values, stop_after=39)
    run(learnable(tested), tmp_path, resume=True)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "values", "words"),
    [
        (without_gradient(learnable(False)), {}, "look like pure noise"),
        (learnable(False), {"noise_multiplier": 1000}, "look like pure noise"),
        (without_gradient(learnable()), {"noise": "shared", "lr": 1e-3}, "pure noise, and the test loss has not"),
        (without_gradient(learnable()), {"method": "pkk", "compression": 2, "lr": 1e-3}, ": the test loss has not"),
        (without_gradient(learnable(False)), NO_PRIVACY, "are zero"),
    ],
)
def test_a_run_that_learns_nothing_says_so_early_and_at_its_end(tmp_path, capsys, task, values, words):
    run(task, tmp_path, **RUN | values, stop_after=10)
    assert capsys.readouterr().err.count(words) == 1
    run(task, tmp_path, resume=True)
    assert capsys.readouterr().err.count(words) == 1 and (tmp_path / "summary.json").exists()


def tally_of(task, **values):
    server, clients = federation_on(task, **{"method": "none", "repeatable_noise": True} | values)
    hub, evidence = Hub(server, LocalLink([clients])), Evidence(server.replica, server.replica.weights.clone(), Tally())
    while server.replica.round < server.setup.plan.rounds and not evidence.tally.found:
        hub.wait_for_quorum()
        evidence.before_round()
        evidence.after_round(hub.play_round().total)
    return evidence.tally


def scores(tally):
    """Each is a standard Gaussian under pure noise."""
    energy = (tally.energy - tally.cells) / math.sqrt(2 * tally.cells)
    return energy, tally.agreement / math.sqrt(tally.agreement_variance or 1)


@pytest.mark.parametrize(
    "values",
    [
        {"bits": 4},
        {"bits": 4, "noise": "worker"},
        {"noise": "shared"},
        {"method": "fedavg", "noise": "worker", "local_steps": 2},
        {"method": "fetchsgd", "compression": 2, "clip_quantile": 0.5},
        {"unit": "client", "clients_per_round": 2},
        {"unit": "client", "clients_per_round": 1, "cohorts": "cyclic"},
    ],
    ids=str,
)
def test_the_noise_is_known_in_every_mode_to_within_a_percent(values):
    """400,000 cells show an error of 1% in the variance as 4.5 deviations."""
    tally = tally_of(without_gradient(wide_task(4)), rounds=16, noise_multiplier=2, **values)
    assert not tally.found and tally.rounds == 16 and max(map(abs, scores(tally))) < 3


def test_noise_that_is_taken_for_less_than_it_is_would_pass_as_a_signal(monkeypatch):
    monkeypatch.setattr("fedsketch.privacy.mechanisms.encodings._rounding_share", lambda bits: 0)
    assert tally_of(without_gradient(wide_task(4)), rounds=16, noise_multiplier=2, bits=4, noise="worker").found


@pytest.mark.parametrize(("signal", "found"), [(0.0, range(3)), (2.0, range(90, 101))])
def test_pure_noise_is_seldom_taken_for_a_signal_and_a_faint_one_is_found(signal, found):
    """100 runs of 30 sums. The signal is so faint that its energy alone would seldom give it away."""
    server, _ = federation_on(toy_task(), method="none", noise_multiplier=10, rounds=30)  # a deviation of 1
    replica, first, count = server.replica, server.replica.weights.clone(), 0
    mean = torch.full((163,), signal / math.sqrt(163))
    for _ in range(100):
        replica.weights.copy_(first)
        evidence = Evidence(replica, first, Tally())
        for _ in range(30):
            evidence.before_round()
            table = mean + torch.randn(163)
            evidence.after_round(Noised({"table": table}, range(3), multiplier=10, variance=1))
            replica.weights.sub_(table)
        count += evidence.tally.found
    assert count in found
