"""Every released flag, and every key of a settings file or of Flower's configs, is still taken."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import tomli_w

from fedsketch import FedsketchError
from fedsketch.engines.flower import respond, serve
from tests.release import RECORDED, flower, runs, surface, toy
from tests.release.commands import attempt, flags, output_of
from tests.release.comparing import load

RELEASED = load(RECORDED / "surface.json")

# Settings that go together, and between them use every flag. The task is looked up only once they have all passed.
NO_TASK = {"task": "nowhere"}
GROUPS = [
    {
        "model": "mlp", "lora-rank": 4, "data-dir": "data", "test-data": "public.csv", "label": "ill",
        "client-column": "site", "schema": "schema.toml", "examples": 100, "clients": 4, "partition": "dirichlet",
        "dirichlet-alpha": 0.3, "classes-per-client": 3, "redraw-partition": True, "compression": "auto",
        "sketch-error": 0.1, "rows": 2, "unsketched": "*.bias,head.*", "unsketched-below": 10, "bits": 8,
        "privacy": True, "epsilon": 2.5, "delta": 1e-6, "noise": "shared", "colluders": 1, "clip-norm": 0.5,
        "clip-quantile": 0.5, "repeatable-noise": False, "rounds": 3, "batch-size": 10, "lr": 0.1,
        "lr-schedule": "cosine", "momentum": 0.5, "weight-decay": 0.01, "seed": 3, "engine": "local", "device": "cpu",
        "microbatch": 4, "eval-every": 2, "compressibility": False, "out": "out", "quorum": 0.75, "timeout": 30,
        "checkpoint-every": 2, "stop-after": 2, "resume": False,
    },
    {
        "method": "tophcs", "compression": 4, "top-k": 5, "top-h": 2, "candidates": 2, "error-feedback": True,
        "unit": "client", "noise-multiplier": 1.5, "clients-per-round": 2, "cohorts": "cyclic", "bands": 2,
        "local-steps": 2, "local-batch-size": 4, "local-lr": 0.1, "redraw-partition": False, "ledger": "own.ledger",
    },
    {"privacy": False, "repeatable-noise": True, "compressibility": True, "top-k": 5, "error-feedback": False},
]  # fmt: skip
# The flags that the tests below pass by name.
OWN_FLAGS = {"run": set(), "plan": {"--json"}, "audit": {"--trials", "--confidence", "--most-rounds"}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def passes(command, *words, **settings):
    """Whether the command got past its settings: to the task, or to the audit's refusal of a run without privacy."""
    outcome = attempt(command, *words, **settings)
    return outcome.status == 2 and ("no task nowhere" in outcome.errors or "claims nothing" in outcome.errors)


@pytest.mark.parametrize("command", OWN_FLAGS)
def test_a_command_takes_every_released_setting_as_a_flag_and_from_a_file(command):
    assert passes(command, **NO_TASK, resume=True, out="out") == (command == "run")  # the others always refused it
    used = {"--config", "--resume", *OWN_FLAGS[command]}
    for settings in (group | NO_TASK for group in GROUPS):
        Path("run.toml").write_text(tomli_w.dumps({"format": 1, **settings}))
        assert passes(command, **settings) and passes(command, config="run.toml")
        used.update(word for word in flags(settings) if word.startswith("--"))
    assert used == set(RELEASED["flags"][command])
    assert not passes(command, **NO_TASK, never_released=1) and not passes(command, **NO_TASK, bits=5)


def test_every_released_choice_is_taken():
    for flag, choices in RELEASED["flags"]["plan"].items():
        for choice in choices:
            assert passes("plan", flag, choice, **NO_TASK, **{"unit": "client"} if flag == "--cohorts" else {}), choice


def test_the_help_lists_every_released_flag_and_choice(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["client", "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module("fedsketch.client", run_name="__main__")
    today = surface.flags() | {"mpirun": surface.flags_in(capsys.readouterr().out)}
    for command, released in (RELEASED["flags"] | {"mpirun": RELEASED["flags"]["run"]}).items():
        assert all(set(choices) <= set(today[command][flag]) for flag, choices in released.items()), command
    assert output_of("--version").startswith("fedsketch ")


def test_the_audit_takes_its_own_flags():
    settings = {"task": toy.NAME, "clients": 2, "noise_multiplier": 1, "compression": 2, "device": "cpu"}
    printed = " ".join(output_of("audit", trials=10, confidence=0.999999, most_rounds=1, **settings).split())
    assert all(words in printed for words in ("10 runs", "99.9999%", "1 round"))


@pytest.mark.parametrize("trust", RELEASED["flags"]["ledger"]["--trust"])
@pytest.mark.parametrize("unit", RELEASED["flags"]["ledger"]["--unit"])
def test_a_new_ledger_takes_its_flags(unit, trust):
    output_of("ledger", "new.ledger", epsilon=2, delta=1e-7, unit=unit, trust=trust)
    assert runs.statement_of("new.ledger")["terms"] == ["epsilon 2, delta 1e-07", unit, trust]


def test_evaluate_takes_a_task_for_a_run_from_python(copy_of):
    copy_of("stopped/python")
    model, task = runs.train_from_python(resume=True), toy.task()
    loss = task.loss(model, task.test_data).mean().item()
    assert runs.scores_of("stopped/python", task=toy.NAME)["loss"] == pytest.approx(loss, rel=1e-4)


def test_flowers_run_config_declares_and_takes_every_released_key():
    released = RELEASED["run-config"]
    assert released.items() <= surface.run_config().items()
    assert set(released) <= {key for group in (*GROUPS, NO_TASK) for key in group}
    for group in GROUPS:
        given = {key: value for key, value in (group | NO_TASK).items() if key in released}
        with pytest.raises(FedsketchError, match="no task nowhere|needs the local engine"):  # noqa: RUF043
            serve(None, flower.context_of(run_config=released | given))


NODE = {
    "partition-id": 0, "num-partitions": 1, "task": "csv", "model": "linear", "partition": "iid", "clients": 2,
    "data-dir": "files/all.csv", "client-column": "clinic", "schema": "files/public.csv", "label": "diagnosis",
    "ledger": "ledgers/unused.ledger", "device": "cpu",
}  # fmt: skip
WRONG = {
    "partition-id": 1, "num-partitions": 0, "task": "text", "model": "mlp", "partition": 3, "clients": 3,
    "data-dir": "nowhere", "client-column": "nowhere", "schema": "files/tables/north.csv", "label": "smoker",
    "ledger": "nowhere", "device": "cuda:99",
}  # fmt: skip


def deploy(node_config):
    server = {"task": "csv", "label": "diagnosis", "test-data": "files/public.csv", "clients": 2, "examples": 24}
    server |= {"method": "none", "noise": "worker", "noise-multiplier": 2.0, "rounds": 2, "out": "out"}
    with flower.grid_of(respond, [node_config]) as grid:
        serve(grid=grid, context=flower.context_of(run_config=RELEASED["run-config"] | server))


def test_a_node_with_every_released_key_trains_and_pays(copy_of):
    copy_of("files", NODE["ledger"])
    deploy(NODE)
    assert json.loads(Path("out/summary.json").read_text())["updates"] == 2
    assert runs.statement_of(NODE["ledger"])["releases"] == [[2, 2.0, 0.125]]


@pytest.mark.parametrize("key", NODE)
def test_a_node_still_reads_each_key(key, copy_of):
    """A node ignores keys that it does not know, so only a wrong value shows that one is read."""
    copy_of("files", NODE["ledger"])
    with pytest.raises(FedsketchError):
        deploy(NODE | {key: WRONG[key]})
