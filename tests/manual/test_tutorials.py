"""Each tutorial's shell blocks run as they are written, in an empty folder, and give what the page says."""

import csv
import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from experiments.sites.consortium import free_port
from tests import processes
from tests.manual import forks
from tests.manual.pages import DOCS, ROOT, blocks

pytestmark = pytest.mark.engine
_IMPORTS = [
    "dp_accounting",
    "experiments.sites.preloaded",
    "fedsketch.engines.local",
    "fedsketch.tasks.digits",
    "sklearn.datasets",
    "torch.utils.tensorboard",
]
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
# TensorBoard lists its charts, since it would serve them for ever. Flower only checks and builds the app: a simulation
# takes half a minute, and tests/engines runs the same two functions in one.
_STAND_INS = """
tensorboard() { command tensorboard --inspect "$@"; }
flwr() { command flwr build --app "$2"; }
"""


@pytest.fixture(scope="module")
def prelude():
    """Shell functions that go before a tutorial. The first makes `fedsketch` start at once."""
    with tempfile.TemporaryDirectory() as name:  # a socket needs a short path
        folder = Path(name)
        socket, log = folder / "socket", folder / "log"
        command = [sys.executable, "-m", forks.__name__, "serve", socket, *_IMPORTS]
        server = processes.start(command, folder, log, cwd=ROOT, **_ENVIRONMENT)
        try:
            processes.wait_for(socket.exists, server, log)
            run = shlex.join([sys.executable, "-IS", forks.__file__, "run", str(socket)])
            yield f'fedsketch() {{ {run} "$@"; }}\n{_STAND_INS}'
        finally:
            processes.kill(processes.marked(folder))
            server.wait()


def script_of(tutorial):
    return "".join(blocks((DOCS / f"tutorial-{tutorial}.md").read_text(), "sh"))


def follow(script, folder, **env):
    """All the output, for a user who answers a question with yes."""
    (folder / "tutorial.sh").write_text(script)
    code, output = processes.run(["bash", "-c", "echo y | bash -e tutorial.sh"], folder, **env, **_ENVIRONMENT)
    assert code == 0, output
    return output


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def test_the_consortium_goes_from_files_to_predictions(prelude, tmp_path):
    from sklearn.metrics import roc_auc_score

    output = follow(prelude + script_of("consortium").replace("8443", str(free_port())), tmp_path)
    assert "Take part?" in output and "for server hub" in output
    with (tmp_path / "new.csv").open() as truth, (tmp_path / "scores.csv").open() as scores:
        outcomes = [row["readmitted"] == "yes" for row in csv.DictReader(truth)]
        assert roc_auc_score(outcomes, [float(row["probability_yes"]) for row in csv.DictReader(scores)]) > 0.72
    summary = summary_of(tmp_path / "run")
    assert summary["unit"] == "person" and summary["epsilon_against_cheating_server"] <= 3
    assert "3 sites: north, south, west" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert all(len(list(tmp_path.glob(f"{site}/runs/*/report.html"))) == 1 for site in ("north", "south", "west"))


def test_the_fine_tuner_trains_both_models_and_loads_one(prelude, tmp_path):
    """A folder that has a model's name is loaded in its place, so tiny ones stand in for the downloads."""
    from tests import tiny_models

    tiny_models.text_encoder(tmp_path / "sentence-transformers" / "all-MiniLM-L6-v2")
    tiny_models.language_model(tmp_path / "distilbert" / "distilgpt2")
    output = follow(prelude + script_of("fine-tuning"), tmp_path)
    assert "question,prediction,probability_delivery,probability_refund,probability_repair" in output
    summary = summary_of(tmp_path / "replier")
    assert summary["method"] == "aimed" and summary["epsilon"] <= 8
    assert summary["metrics"]["perplexity"] < 240  # guessing among the 257 tokens gives 257


@pytest.mark.skipif(not (shutil.which("mpirun") and shutil.which("flwr")), reason="needs mpirun and Flower")
def test_the_researcher_compares_methods_and_changes_engines(prelude, tmp_path):
    script = script_of("research").replace("for seed in 0 1;", "for seed in 0;")
    output = follow(prelude + script, tmp_path, HOME=str(tmp_path), FLWR_HOME=str(tmp_path / "flwr"))
    rows = [line.split()[:2] for line in output.splitlines() if line.startswith(("fetchsgd  ", "fresh  "))]
    assert rows == [[method, ratio] for method in ("fetchsgd", "fresh") for ratio in ("4", "64")]
    assert "privacy/epsilon" in output and (tmp_path / "quality.png").exists() and list(tmp_path.glob("*.fab"))
    for run, engine, least in (("first", "local", 0.9), ("on-mpi", "mpi", 0.6)):
        summary = summary_of(tmp_path / run)
        assert summary["engine"] == engine and summary["accuracy"] > least
    assert summary_of(tmp_path / "on-mpi")["download_bytes"] == summary_of(tmp_path / "runs" / "mine")["download_bytes"]
