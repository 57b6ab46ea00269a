"""The defaults for users' own models, and for small messages."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedsketch
from fedsketch.config import planning
from fedsketch.config.defaults import resolve, with_learning_rate
from fedsketch.config.plugins import choose
from fedsketch.problem.recipe import Recipe
from fedsketch.settings import parse, with_first_defaults


def rows(size, seed, inputs=8):
    """One label in twelve is positive."""
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(size, inputs, generator=random)
    return x, (torch.rand(size, generator=random) < (x[:, 0] - 2.8).sigmoid()).long()


def task_of(model, loss=None, inputs=8, scale=1, **more):
    x, y = rows(300, 0, inputs)
    data = TensorDataset(scale * x, y)
    return fedsketch.Task.from_datasets(model, [data, data], loss or nn.CrossEntropyLoss(), **more)


def resolved(task, name="python", **values):
    asked = parse({"task": name, "clients": task.clients, "model": task.model or None, "noise_multiplier": 2} | values)
    settings = resolve(asked, choose(asked), task)
    return with_learning_rate(settings, choose(asked), task, planning.make_plan(settings, task))


@pytest.mark.parametrize(("values", "is_calibrated"), [({}, True), ({"clip_norm": 0.1}, False)])
def test_the_mean_risk_of_a_rare_label_is_near_its_rate(tmp_path, values, is_calibrated):
    torch.manual_seed(0)
    model, (x, y) = nn.Linear(30, 2), rows(6000, 1, 30)
    how = {"rounds": 60, "noise_multiplier": 1.5, "repeatable_noise": True, "holdout": 0, "quiet": True}
    fedsketch.train(model, [TensorDataset(x, y)], nn.CrossEntropyLoss(), out=tmp_path, **how, **values)
    assert (abs(model(x).softmax(1)[:, 1].mean() / y.float().mean() - 1) < 0.2) == is_calibrated


def test_the_clip_norm_is_near_the_gradient_of_a_wrong_example():
    model, (x, _) = nn.Linear(50, 2), rows(100, 1, 50)
    norms = []
    for row in x:
        model.zero_grad()
        nn.functional.cross_entropy(model(row) + torch.tensor([4, 0]), torch.tensor(1)).backward()
        norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm())
    assert resolved(task_of(model, inputs=50)).clip_norm == pytest.approx(float(torch.stack(norms).median()), rel=0.15)


def test_the_clip_norm_follows_the_public_rows_and_never_the_clients():
    model, (x, y) = nn.Linear(8, 2), rows(50, 1)
    usual = resolved(task_of(model)).clip_norm
    assert resolved(task_of(model, scale=100)).clip_norm == usual
    public = resolved(task_of(model, test_dataset=TensorDataset(10 * x, y))).clip_norm
    assert public == pytest.approx(10 * usual, rel=0.2)


def test_a_person_and_a_number_get_more_room_and_many_classes_less():
    two = resolved(task_of(nn.Linear(8, 2))).clip_norm
    assert resolved(task_of(nn.Linear(8, 2), person_ids=[list(range(300))] * 2)).clip_norm > two
    assert resolved(task_of(nn.Linear(8, 1), nn.MSELoss())).clip_norm > two
    assert resolved(task_of(nn.Linear(8, 1), nn.BCEWithLogitsLoss())).clip_norm == two
    assert resolved(task_of(nn.Linear(8, 10))).clip_norm < two


@pytest.mark.parametrize(
    ("model", "values"),
    [
        (nn.Linear(8, 2), {"lr": 2.0}),
        (nn.Linear(8, 2), {"unit": "client"}),
        (nn.Linear(784, 2), {}),
        (nn.Sequential(nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 2, 8), nn.Flatten(), nn.Linear(2, 2)), {}),
    ],
)
def test_other_runs_keep_the_small_clip_norm(model, values):
    assert resolved(task_of(model), **values).clip_norm == 0.1


def test_a_built_in_task_keeps_its_defaults_under_train():
    task = fedsketch.load_task("digits")
    named, passed = resolved(task, "digits"), resolved(task)
    assert passed.model_copy(update={"task": "digits"}) == named
    assert (named.rounds, named.batch_size, named.compression, named.clip_norm) == (100, 360, 10, 0.1)
    assert resolved(dataclasses.replace(task, recipe=Recipe())).rounds == 200


@pytest.mark.parametrize(
    ("outputs", "values", "expected"),
    [
        (2, {}, (1, 32)),
        (113, {}, (1, 32)),  # 4,068 bytes
        (114, {}, ("auto", 32)),
        (500, {}, ("auto", 8)),
        (1000, {}, ("auto", 4)),
        (2, {"compression": "auto"}, ("auto", 32)),
        (2, {"compression": "auto", "least_bytes": 0}, ("auto", 4)),
        (2, {"compression": 4}, (4, 8)),
    ],
)
def test_a_small_message_is_neither_compressed_nor_rounded(outputs, values, expected):
    settings = resolved(task_of(nn.Linear(8, outputs)), **values)
    assert (settings.compression, settings.bits) == expected


@pytest.mark.parametrize(("values", "holds"), [({}, True), ({"least_bytes": 0}, False)])
def test_auto_stops_at_a_small_message(tmp_path, values, holds):
    how = {"rounds": 8, "noise_multiplier": 50, "repeatable_noise": True, "holdout": 0, "quiet": True}
    summary = fedsketch.train(task_of(nn.Linear(8, 1000)), out=tmp_path, **how, **values)
    assert (summary["upload_bytes"] > 0.9 * 4096) == holds


def like_fashion_mnist(clients):
    task = task_of(nn.Linear(8, 1000))
    recipe = Recipe(name="fashion-mnist")
    return dataclasses.replace(task, recipe=recipe, model="mlp", clients=clients, train_size=60_000)


def test_with_several_rows_the_step_stops_falling_with_the_cells():
    task = like_fashion_mnist(8)
    usual, many, most = (resolved(task, compression=ratio).lr for ratio in (64, 256, 1000))
    assert most == many == pytest.approx(usual / 2**0.25, rel=0.01)
    assert resolved(task, compression=1000, rows=1).lr < 0.75 * most


@pytest.mark.parametrize(
    ("values", "lr"),
    [
        ({"method": "none"}, 0.14),
        ({"compression": 40, "bits": 4}, 0.14),
        ({"method": "none", "clients_per_round": 500}, 0.14),
        ({"method": "none", "clients_per_round": 50}, 0.07),
        ({"method": "none", "clients_per_round": 10}, 0.03),
        ({"compression": 16}, 0.03),
    ],
)
def test_without_privacy_a_mean_that_varies_little_gets_a_larger_step(values, lr):
    plain = {"unit": "client", "clients_per_round": 100, "privacy": False, "noise_multiplier": None}
    assert resolved(like_fashion_mnist(1000), **plain | values).lr == lr


def test_a_language_models_adapters_take_four_times_the_step():
    task = dataclasses.replace(task_of(nn.Linear(8, 1000)), recipe=Recipe(name="text"), model="some/model")
    assert resolved(task, "text", lora_rank=8).lr == pytest.approx(4 * resolved(task, "text").lr, rel=0.01)


def test_adam_moves_pretrained_weights_far_less_than_adapters_or_new_ones():
    new = task_of(nn.Linear(8, 1000))
    pretrained = dataclasses.replace(new, recipe=Recipe(name="text"), model="some/model")
    adam = {"optimizer": "adam", "method": "none", "rounds": 25, "momentum": 0}
    assert resolved(pretrained, "text", **adam).lr == pytest.approx(0.001)
    assert resolved(pretrained, "text", lora_rank=8, **adam).lr == pytest.approx(0.02)
    assert resolved(new, **adam).lr == pytest.approx(0.02)


def test_a_run_that_stored_no_least_size_has_none():
    assert with_first_defaults({"compression": "auto"})["least-bytes"] == 0
    assert with_first_defaults({"compression": "auto", "least-bytes": 9})["least-bytes"] == 9
