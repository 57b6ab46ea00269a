"""`fedsketch.train` as a notebook uses it: tasks, callbacks, histories, seeds, errors, and cells that are run again."""

import dataclasses
import json
import traceback
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from fedsketch import FedsketchError, train
from fedsketch.config import preparation
from fedsketch.federation import checkpoints
from fedsketch.privacy import accounting
from fedsketch.reports.statement import rounded_up
from fedsketch.settings import parse
from tests.wiring import federation_on, node_for, toy_task

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
RUN = {"rounds": 6, "eval_every": 2, "compression": 2, "device": "cpu", "quiet": True}
PRIVATE = RUN | {"batch_size": 15, "noise_multiplier": 2}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def spent(rounds):
    return accounting.epsilon(2, 0.5, rounds, 1e-5)


def weights_of(summary):
    return torch.cat([x.flatten() for x in load_file(Path(summary["out"], "model.safetensors")).values()])


def test_on_round_sees_every_round_and_the_history_keeps_those_that_were_evaluated():
    seen = []
    summary = train(toy_task(), on_round=seen.append, metrics={"bytes": lambda o, t: torch.nan}, **PRIVATE)
    each = summary["upload_bytes"] + summary["download_bytes"]
    assert [(x["round"], x["epsilon"], x["bytes"]) for x in seen] == [(n, spent(n), n * each) for n in range(1, 7)]
    assert list(seen[0]) == ["round", "epsilon", "bytes"]
    assert summary["history"] == [x | {"test/bytes": None} for x in seen[1::2]]
    assert (seen[-1]["accuracy"], seen[-1]["loss"]) == (summary["accuracy"], summary["loss"])
    assert (summary["planned_epsilon"], summary["planned_rounds"]) == (summary["epsilon"], summary["rounds"])
    assert "planned" not in summary["privacy_statement"]


def test_an_early_ending_finishes_the_run_and_states_both_epsilons():
    values = PRIVATE | {"out": "out", "noise": "worker"}
    summary = train(toy_task(), on_round=lambda record: record["round"] == 3, **values)
    assert [summary[key] for key in ("rounds", "updates", "epsilon")] == [3, 3, spent(3)]
    assert (summary["planned_rounds"], summary["planned_epsilon"]) == (6, spent(6))
    assert summary["epsilon_against_server"] == spent(6) > spent(3)
    assert [x["round"] for x in summary["history"]] == [2, 3]
    assert summary["loss"] == summary["history"][1]["loss"] != summary["history"][0]["loss"]
    for words in (f"is ({rounded_up(spent(6))}, 1e-05)-", f"having spent epsilon {rounded_up(spent(3))}.", "up to 6"):
        assert words in summary["privacy_statement"]
    assert not Path("out", checkpoints.CHECKPOINT).exists() and not list(Path("state/fedsketch").iterdir())
    assert train(toy_task(), resume=True, **values) == summary and checkpoints.read_journal(Path("out"))[1] == 3


@pytest.mark.parametrize("culprit", ["on_round", "metric"])
@pytest.mark.parametrize("round", [4, 6])
def test_an_error_between_rounds_is_the_callers_own_and_loses_neither_a_round_nor_the_history(culprit, round):
    values, seen = PRIVATE | {"repeatable_noise": True, "method": "local-topk", "checkpoint_every": 100}, []

    def fail_if(name, now):
        if (name, now) == (culprit, round):
            raise FileNotFoundError("mine")

    metrics = {"loss": lambda outputs, targets: fail_if("metric", len(seen) + 1) or outputs.mean()}
    with pytest.raises(FileNotFoundError, match=f"mine\nStopped after round {round}"):
        train(
            toy_task(), on_round=lambda x: seen.append(x) or fail_if("on_round", x["round"]), metrics=metrics,
            out="out", **values,
        )  # fmt: skip
    metrics = {"loss": lambda outputs, targets: outputs.mean()}
    resumed, whole = (train(toy_task(), metrics=metrics, out=out, resume=True, **values) for out in ("out", "whole"))
    assert torch.equal(weights_of(resumed), weights_of(whole))
    assert resumed["history"] == [x for x in whole["history"] if (culprit, x["round"], round) != ("metric", 4, 4)]


def test_quiet_prints_nothing(capfd):
    values = PRIVATE | {"out": "out", "resume": True}
    for more in ({"stop_after": 3}, {}, {}):
        train(toy_task(), **values | more)
    assert [line for line in "".join(capfd.readouterr()).splitlines() if "warning" not in line] == []
    train(toy_task(), **PRIVATE | {"quiet": False})
    printed = capfd.readouterr()
    assert "round 2/6" in printed.err and "Privacy" in printed.out


def test_the_summary_names_no_path_and_nothing_of_a_secret_cohort_or_the_number_of_examples(tmp_path):
    task = dataclasses.replace(toy_task(clients=6), model=str(tmp_path))
    values = RUN | {"unit": "client", "clients_per_round": 2, "noise_multiplier": 2, "eval_every": 1}
    one, other = (train(task, examples=7654321, repeatable_noise=True, seed=n, **values) for n in (0, 1))
    assert [x["bytes"] for x in one["history"]] == [x["bytes"] for x in other["history"]]
    assert "examples" not in one["settings"] and str(tmp_path) not in json.dumps(one)
    assert (one["settings"]["clients_per_round"], other["settings"]["seed"]) == (2, 1) and one["settings"]["lr"] > 0
    paths = dict.fromkeys(["data-dir", "test-data", "schema", "ledger", "out"], "/home/ward")
    assert "ward" not in json.dumps(preparation.outline_of(parse(paths), "local").settings)


@pytest.mark.parametrize("values", [{"batch_size": 9}, {"unit": "client", "clients_per_round": 3}], ids=str)
def test_a_run_repeats_with_its_seed_only_without_privacy(values):
    first = nn.Sequential(nn.Linear(12, 10), nn.Dropout(), nn.Linear(10, 3)).state_dict()

    def build():
        model = nn.Sequential(nn.Linear(12, 10), nn.Dropout(), nn.Linear(10, 3))
        model.load_state_dict(first)
        return model

    def trained(**more):
        return weights_of(train(dataclasses.replace(toy_task(clients=5), build_model=build), **RUN | values | more))

    plain = {"privacy": False, "compression": 1, "method": "none"}
    assert torch.equal(trained(**plain), trained(**plain))
    assert not torch.equal(trained(**plain), trained(**plain, seed=1))
    plan = federation_on(toy_task(), **{"noise_multiplier": 2} | values)[0].setup.plan
    assert plan.source("sample", 0, 0).key() != plan.source("sample", 0, 0).key()


def _unreadable(client):
    raise KeyError("row of Alice")


@pytest.mark.parametrize("fault", [{"client_data": _unreadable}, {"loss": lambda model, batch: _unreadable(0)}])
def test_a_clients_error_keeps_its_cause_in_the_callers_process_and_nowhere_else(fault):
    task = dataclasses.replace(toy_task(), test_data=None, **fault)
    with pytest.raises(FedsketchError, match="failed: KeyError: 'row of Alice'") as caught:
        train(task, **PRIVATE)
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "_unreadable"
    assert not any(b"Alice" in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    server, _ = federation_on(toy_task(), batch_size=30, noise_multiplier=2)
    server.open_round()
    said = b"".join(node_for(0, 1, {}, task, trusting=True).answer([server.start(), *server.calls(range(3))]))
    assert b"its own log" in said and b"Alice" not in said


def test_a_cell_that_is_run_again_overwrites_nothing_and_says_what_it_costs():
    first = train(toy_task(), out="out", rerun=True, **PRIVATE)
    stored = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(FedsketchError, match=r"resume=True.*rerun=True"):
        train(toy_task(), out="out", **PRIVATE)
    for number in (2, 3):
        with pytest.warns(UserWarning, match=f"goes to out-{number}. On the same data it spends epsilon again"):
            assert train(toy_task(), out="out", rerun=True, **PRIVATE)["out"] == f"out-{number}"
    assert first["out"] == "out" and stored == {path: path.read_bytes() for path in Path("out").iterdir()}


def test_a_module_that_holds_an_earlier_run_draws_a_warning():
    model = nn.Linear(12, 3)
    arguments = model, [TensorDataset(*toy_task().client_data(c)) for c in range(3)], nn.CrossEntropyLoss()
    values = PRIVATE | {"compression": 1}
    for _ in range(2):
        train(*arguments, out="out", resume=True, **values)
    with pytest.warns(UserWarning, match="the run in out left in the model, and its epsilon does not count"):
        train(*arguments, **values)
    model.reset_parameters()
    train(*arguments, **values)


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        (toy_task(), {"loss_fn": nn.MSELoss()}, "has its own data and loss"),
        (nn.Linear(2, 2), {}, "needs a model with client_datasets and loss_fn, or a Task"),
        (toy_task(), {"on_round": []}, "on_round must be a function"),
        (toy_task(), {"rerun": True, "resume": True, "out": "out"}, "only one of them"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_before_anything_is_written(model, arguments, words):
    with pytest.raises(FedsketchError, match=words):
        train(model, **arguments)
    assert not list(Path().iterdir())
