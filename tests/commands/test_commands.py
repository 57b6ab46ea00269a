import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fedsketch.cli import main
from fedsketch.commands.dry_run import dry_run
from fedsketch.commands.plan import forecast
from fedsketch.engines.local import link_for
from fedsketch.federation.worker import Operator
from fedsketch.settings import parse
from fedsketch.tasks import load_task
from tests.wiring import METHODS, play, roomy, toy_task


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job_for(task, **values):
    return dry_run(parse({"device": "cpu", "noise_multiplier": 4, "repeatable_noise": True, **values}), task)


SAMPLED = {"unit": "client", "clients_per_round": 4, "cohorts": "sampled"}
RUNS = [
    *({"method": method, **roomy(method)} for method in METHODS),
    *({"method": method, "compression": 3, "bits": 8} for method in ("sketched-sgd", "pkk", "fetchsgd")),
    *({"method": "local-topk", "top_k": k, "bits": 4} for k in (2, 20)),
    *(
        {"noise": noise, "compression": 2, **unit, **more}
        for noise in ("server", "worker", "shared")
        for unit in ({}, {"unit": "client"}, SAMPLED)
        for more in ({}, {"bits": 32 if (noise, unit) == ("server", SAMPLED) else 4, "clip_quantile": 0.5})
    ),
    {"top_k": 5, "compression": 2, "unsketched": "*.bias"},
    {"privacy": False, "noise_multiplier": None},
    {"compression": "auto", "least_bytes": 0},
]


@pytest.mark.parametrize("values", RUNS, ids=lambda values: "-".join(map(str, values.values())))
def test_the_planned_bytes_are_those_of_the_run(values):
    job = job_for(toy_task(clients=12 if "clients_per_round" in values else 5), rounds=5, **values)
    facts = forecast(job)
    outcomes = [outcome for outcome in play(job.server, link_for(job)) if outcome]
    assert facts["bytes_are_exact"] == (not {"pkk", "local-topk", "auto"} & set(values.values()))
    for way in ("upload", "download"):
        sizes, planned = [getattr(outcome, way) for outcome in outcomes], facts[f"{way}_bytes"]
        if facts["bytes_are_exact"]:
            assert (planned, facts[f"total_{way}_bytes"]) == pytest.approx((sum(sizes) / len(sizes), sum(sizes)))
        elif facts["first_round"]:
            assert facts["first_round"][f"{way}_bytes"] == sizes[0] <= max(sizes) <= planned
        else:
            assert max(sizes) <= planned <= 2 * max(sizes)


@pytest.mark.parametrize("values", [{"batch_size": 200}, {"unit": "client", "clients": 60}], ids=["example", "client"])
def test_the_expected_sketch_error_is_that_of_real_tables_and_reads_no_client(values):
    task = load_task(parse(values))
    job = job_for(dataclasses.replace(task, client_data=None), compression=16, clip_norm=0.01, **values)
    replica, error = job.server.replica, forecast(job)["sketch_error"]
    assert error["none_agree"] <= error["first_model"] < error["all_agree"]

    whole = job_for(task, compression=1, clip_norm=0.01, **values).server.replica
    total = sum(whole.setup.build_worker(whole, task, [], Operator()).releases(range(task.clients), task.clients))
    pieces = total.split([p.numel() for p in whole.parameters.values()])
    named = {name: x.view_as(p) for (name, p), x in zip(whole.parameters.items(), pieces, strict=True)}
    estimates = torch.stack([replica.method.unsketch(replica.method.sketch(named, t), t) for t in range(20)])
    measured = float((estimates - total).square().mean()) / (4 * 0.01) ** 2
    assert 0.6 < measured / error["first_model"] < 1.6


def test_without_a_test_set_the_floor_and_the_ceiling_remain():
    task = dataclasses.replace(toy_task(), test_data=None)
    error = forecast(job_for(task, compression=2, batch_size=10))["sketch_error"]
    assert error["first_model"] is None
    assert error["all_agree"] == pytest.approx(10 * error["none_agree"]) and error["none_agree"] > 0
    assert forecast(job_for(task, compression=1))["sketch_error"]["all_agree"] == 0
    assert forecast(job_for(task, method="signum"))["sketch_error"] is None


def test_plan_ledger_and_evaluate_agree_with_a_run(capsys):
    def said(*words, code=0):
        assert main(words) == code
        return "".join(capsys.readouterr())

    assert "Spent     0.0%" in said("ledger", "my.ledger", "--epsilon", "2", "--trust", "secure-sum")
    before = Path("my.ledger").read_bytes()
    flags = ["--rounds", "3", "--noise", "shared", "--noise-multiplier", "2", "--ledger", "my.ledger", "--out", "run"]
    text, facts = said("plan", *flags), json.loads(said("plan", "--json", *flags))
    assert "the run fits" in text and "against a server that breaks it" in text
    assert facts["client_noise_multiplier"] == pytest.approx(2 / 5**0.5)
    assert "does not fit" in said("plan", *flags, "--rounds", "30", code=1)
    assert "does not trust the server" in said("plan", *flags, "--noise", "server", code=1)
    assert "never change" in said("ledger", "my.ledger", "--epsilon", "9", code=2)
    assert [path.name for path in Path().iterdir()] == ["my.ledger"] and Path("my.ledger").read_bytes() == before

    said("run", *flags)
    summary = json.loads(Path("run/summary.json").read_text())
    shared = facts.keys() & summary.keys()
    assert {"epsilon_against_cheating_server", "upload_bytes", "download_bytes"} <= shared
    assert {key: facts[key] for key in shared} == {key: summary[key] for key in shared}
    shown = said("ledger", "my.ledger")
    assert "epsilon 2, delta 1e-05" in shown and "3 at noise multiplier 2" in shown and " 0.0%" not in shown
    assert f"accuracy {summary['accuracy']:.6g}\n" in said("evaluate", "run", "--device", "cpu")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ledger missing", "there is no ledger"),
        ("ledger new --epsilon nan", "a limit needs an epsilon"),
        ("evaluate missing", "not a finished run"),
        ("plan --resume", "is for fedsketch run"),
        ("plan --rounds 1 --noise-multiplier 2 --ledger missing", "there is no ledger"),
        ("audit --no-privacy", "claims nothing"),
        ("audit --repeatable-noise", "claims nothing"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(command, cause, capsys):
    assert main(command.split()) == 2
    assert cause in capsys.readouterr().err and not list(Path().iterdir())


def test_a_bad_flag_is_refused_before_torch_loads():
    commands = [
        "plan --epsilom 3", "plan --epsilon -1", "run --json", "audit --trials 3", "audit --trials x",
        "audit --confidence 95", "audit --confidence nan", "ledger", "ledger a --trust server", "ledger a --rounds 3",
        "ledger a --epsilon 1 --unit ward", "evaluate a --device tpu", "evaluate a --epsilon 3",
    ]  # fmt: skip
    code = (
        "import sys\nfrom fedsketch.cli import main\n"
        f"assert all(main(command.split()) == 2 for command in {commands})\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0 and done.stderr.count("fedsketch: error:") == len(commands), done.stderr
