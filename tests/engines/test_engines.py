"""Starts each engine for real, on loopback. A start is dear, so runs are stopped on one engine and go on on another."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedsketch.cli import main
from tests.clinics import ROWS, new_ledger, steps_paid, write_table
from tests.processes import rounds_begun, run

pytestmark = [pytest.mark.engine, pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")]
ROOT = Path(__file__).parents[2]
COMMON = ["--repeatable-noise", "--partition=dirichlet", "--device=cpu"]
# Two exchanges a round, a memory on each client, and examples that change clients in the last round.
STATEFUL = [*COMMON, "--rounds=4", "--method=sketched-sgd", "--redraw-partition", "--batch-size=480"]
STATEFUL += ["--noise=worker", "--unsketched=*.bias"]
# Four exchanges a round, among a cohort that changes.
SECURE = [*COMMON, "--rounds=30", "--noise=shared", "--unit=client", "--clients=8", "--clients-per-round=6"]
SECURE += ["--method=one_bit:OneBit", "--optimizer=adabelief:AdaBelief"]
CLIENT = [sys.executable, "-m", "fedsketch.client"]
FLOWER = [sys.executable, "-m", "fedsketch", "run", "--engine=flower"]


def mpirun(ranks, *command):
    return ["mpirun", "-n", ranks, *command]


def patched_client(folder, patch):
    (folder / "patched.py").write_text(
        "import os, pathlib, runpy, signal, time\n"
        "from mpi4py import MPI\n"
        "from fedsketch.federation.clients import Clients\n"
        f"rank = MPI.COMM_WORLD.rank\n{patch}\n"
        "runpy.run_module('fedsketch.client', run_name='__main__')\n"
    )
    return [sys.executable, "patched.py"]


@pytest.fixture
def wheel(tmp_path_factory):
    """A folder that holds the unpacked wheel, to put ahead of the checkout on the path."""
    site = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", site], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(site.glob("*.whl"))) as archive:
        assert {name.split("/")[0].partition("-")[0] for name in archive.namelist()} == {"fedsketch"}
        archive.extractall(site)
    return site


def assert_as_local(out, flags, engine):
    local = out.with_name("local")
    assert main(["run", *flags, "--out", str(local)]) == 0
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (out, local)), atol=1e-5, rtol=0)
    ours, theirs = (json.loads((folder / "summary.json").read_text()) for folder in (out, local))
    assert (out / "report.html").exists()
    assert (ours["engine"], ours["kernels"]) == (engine, theirs["kernels"])
    for key in ("epsilon", "updates", "upload_bytes", "download_bytes"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-12)


def test_clients_memories_pass_from_mpi_to_flower_which_runs_from_the_wheel(wheel, tmp_path):
    out = tmp_path / "résultats 1"
    code, log = run(mpirun(3, *CLIENT, *STATEFUL, "--stop-after=2", "--out", out.name), tmp_path)
    assert (code, rounds_begun(out)) == (0, 2), log
    # Numba's cache goes by the source's content, so the wheel need not compile the same kernels again.
    for cache in (ROOT / "fedsketch" / "kernels").rglob("__pycache__"):
        shutil.copytree(cache, wheel / cache.relative_to(ROOT), ignore=shutil.ignore_patterns("*.pyc*", "*.tmp*"))
    path = os.pathsep.join([str(wheel), os.environ["PYTHONPATH"]])
    code, log = run([*FLOWER, "--resume", "--out", out.name], tmp_path, PYTHONPATH=path)
    assert code == 0, log
    assert_as_local(out, STATEFUL, "flower")


def test_plug_ins_and_secure_sums_over_cohorts_survive_ctrl_c_on_flower_and_on_mpi(tmp_path, monkeypatch):
    out = tmp_path / "out"
    for example in ("one_bit.py", "adabelief.py"):
        shutil.copy(ROOT / "examples" / example, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    code, log = run([*FLOWER, *SECURE, "--out=out"], tmp_path, ctrl_c_when=lambda: rounds_begun(out) >= 2)
    assert code == 130 and "--resume" in log.splitlines()[-1], log
    first = rounds_begun(out)
    resume = [*CLIENT, "--resume", "--out=out"]
    _, log = run(mpirun(2, *resume), tmp_path, ctrl_c_when=lambda: rounds_begun(out) >= first + 3)
    assert f"Stopped after round {rounds_begun(out)}," in log and "Traceback" not in log, log
    code, log = run(resume, tmp_path)
    assert code == 0, log
    assert_as_local(out, SECURE, "mpi")


def test_ranks_with_their_own_files_and_ledgers_go_on_without_a_stopped_one_and_a_slow_one_returns(tmp_path):
    client = patched_client(
        tmp_path,
        "handle = Clients.handle\n"
        "def stalling(self, data):\n"
        "    if self.replica.round == 2 and rank == 2:\n"
        "        os.kill(os.getpid(), signal.SIGSTOP)\n"
        "    while self.replica.round == 2 and rank == 3 and b'....' not in pathlib.Path('out/journal').read_bytes():\n"
        "        time.sleep(0.01)\n"
        "    return handle(self, data)\n"
        "Clients.handle = stalling",
    )
    command = mpirun(1, *client, "--task=csv", "--label=ill", "--test-data", write_table(tmp_path / "public.csv", 9))
    command += ["--clients=3", f"--examples={3 * ROWS}", "--noise=worker", "--rounds=100", "--quorum=0.3"]
    command += ["--timeout=12", "--device=cpu", "--out=out"]
    ledgers = [new_ledger(tmp_path / f"{site}.ledger") for site in range(3)]
    for site, ledger in enumerate(ledgers):
        data = write_table(tmp_path / f"{site}.csv", site)
        command += [":", "-n", 1, *client, "--task=csv", "--data-dir", data, "--ledger", ledger.path]
        command += ["--label=ill", "--schema=public.csv"]
    code, log = run(command, tmp_path)
    assert code == 0 and "2 node(s) did not answer in 12 s" in log and "rank 2 does not answer" in log, log
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["updates"] == 100 and summary["accuracy"] > 0.8
    steady, stopped, slow = map(steps_paid, ledgers)
    assert (steady, stopped) == (100, 2) and 10 < slow < 100


def test_ranks_with_data_of_their_own_are_real_nodes(tmp_path):
    write_table(tmp_path / "north" / "a.csv", 0)
    write_table(tmp_path / "north" / "b.csv", 1)
    for seed, name in enumerate("cd"):
        write_table(tmp_path / "south" / f"{name}.csv", 2 + seed)
    command = mpirun(1, *CLIENT, "--task=csv", "--label=ill", "--test-data", write_table(tmp_path / "public.csv", 9))
    command += ["--clients=4", f"--examples={4 * ROWS}", "--noise=shared", "--rounds=2", "--device=cpu", "--out=out"]
    command += [":", "-n", 1, *CLIENT, "--data-dir=north", ":", "-n", 1, *CLIENT, "--data-dir=south"]
    code, log = run(command, tmp_path)
    assert code == 0 and "1.41 times as large" in log, log
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["updates"] == 2 and summary["epsilon"] <= 3 and "1 of the 2 nodes" in summary["privacy_statement"]


def test_a_failing_rank_ends_the_job_with_its_error(tmp_path):
    client = patched_client(tmp_path, "if rank == 1:\n    Clients.handle = lambda *_: 1 / 0")
    code, log = run(mpirun(2, *client), tmp_path)
    assert code != 0 and "error on rank 1: division by zero" in log


@pytest.mark.parametrize(("flag", "words"), [("--epsilom=3", "did you mean"), ("--batch-size=9999", "1437")])
def test_mpi_reports_a_bad_setting_once(tmp_path, flag, words):
    code, log = run(mpirun(2, *CLIENT, flag), tmp_path)
    assert code != 0
    assert (log.count(words), len(log.splitlines())) == (1, 1), log
