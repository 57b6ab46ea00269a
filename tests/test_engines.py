"""Starts each engine for real, on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from fedsketch.cli import main

pytestmark = pytest.mark.engine
ROOT = Path(__file__).parents[1]
SETTINGS = {"clients": 8, "rounds": 4, "noise": "worker", "partition": "dirichlet", "device": "cpu"}
FLAGS = ["--repeatable-noise", *(f"--{name}={value}" for name, value in SETTINGS.items())]
# Two exchanges a round, a memory on each client, and examples that change clients in the last round.
STATEFUL = ["--method=sketched-sgd", "--redraw-partition", "--batch-size=480", "--unsketched=*.bias"]
needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
needs_flower = pytest.mark.skipif(not shutil.which("flwr"), reason="needs Flower")


def run(command, cwd, **env):
    """Runs a command, and fails if it leaves a process behind."""
    env = os.environ | env | {"FEDSKETCH_TEST": str(cwd)}
    try:
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    finally:
        ours = [
            p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("FEDSKETCH_TEST") == str(cwd)
        ]
        _, left = psutil.wait_procs(ours, timeout=5)
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert not left


def mpirun(ranks, *arguments):
    return ["mpirun", "-n", str(ranks), sys.executable, *arguments]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    out = tmp_path_factory.mktemp("local")
    assert main(["run", *FLAGS, "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def local_stateful(tmp_path_factory):
    out = tmp_path_factory.mktemp("stateful")
    assert main(["run", *FLAGS, *STATEFUL, "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A folder that holds the unpacked wheel, to put ahead of the checkout on the path."""
    site = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", site], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(site.glob("*.whl"))) as archive:
        assert {name.split("/")[0].partition("-")[0] for name in archive.namelist()} == {"fedsketch"}
        archive.extractall(site)
    return site


def assert_same_run(out, local, engine):
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (out, local)), atol=1e-5, rtol=0)
    ours, theirs = (json.loads((folder / "summary.json").read_text()) for folder in (out, local))
    assert ours["engine"] == engine
    for key in ("epsilon", "upload_bytes", "download_bytes", "kernels"):
        assert ours[key] == theirs[key]


@needs_mpi
@pytest.mark.parametrize(("ranks", "flags"), [(8, []), (3, STATEFUL)])
def test_mpi_gives_the_local_weights(local, local_stateful, tmp_path, ranks, flags):
    done = run(mpirun(ranks, "-m", "fedsketch.client", *FLAGS, *flags, "--out", "out"), tmp_path)
    assert done.returncode == 0, done.stderr
    assert_same_run(tmp_path / "out", local_stateful if flags else local, "mpi")


@needs_mpi
def test_a_failing_rank_ends_the_job_with_its_error(tmp_path):
    (tmp_path / "faulty.py").write_text(
        "import runpy\n"
        "from mpi4py import MPI\n"
        "from fedsketch.protocol.client import Clients\n"
        "if MPI.COMM_WORLD.rank == 1:\n"
        "    Clients.handle = lambda *_: 1 / 0\n"
        "runpy.run_module('fedsketch.client', run_name='__main__')\n"
    )
    done = run(mpirun(2, "faulty.py"), tmp_path)
    assert done.returncode != 0
    assert "error on rank 1: division by zero" in done.stderr


@needs_mpi
@pytest.mark.parametrize(("flag", "words"), [("--epsilom=3", "did you mean"), ("--batch-size=9999", "1437")])
def test_mpi_reports_a_bad_setting_once(tmp_path, flag, words):
    done = run(mpirun(2, "-m", "fedsketch.client", flag), tmp_path)
    assert done.returncode != 0
    assert (done.stderr.count(words), len(done.stderr.splitlines())) == (1, 1), done.stderr


@needs_flower
def test_the_flower_engine_gives_the_local_weights_from_the_wheel(local_stateful, wheel, tmp_path):
    command = [sys.executable, "-m", "fedsketch", "run", "--engine", "flower", *FLAGS, *STATEFUL]
    done = run([*command, "--out", "résultats 1"], tmp_path, PYTHONPATH=str(wheel))
    assert done.returncode == 0, done.stdout + done.stderr
    assert_same_run(tmp_path / "résultats 1", local_stateful, "flower")


@needs_flower
def test_the_flower_engine_exits_non_zero_when_the_run_fails(tmp_path):
    done = run(["fedsketch", "run", "--engine=flower", "--no-privacy", "--lr=1e38", "--clients=1"], tmp_path)
    assert done.returncode == 2
    assert "lower the learning rate" in done.stderr.splitlines()[-1]


@needs_flower
def test_flwr_run_in_the_checkout_gives_the_local_weights_from_its_bundle(local, tmp_path):
    from fedsketch.engines.flower import launcher

    values = {**SETTINGS, "repeatable-noise": True, "out": str(tmp_path / "out")}
    run_config = " ".join(f"{name}={json.dumps(value)}" for name, value in values.items())
    with launcher.superlink() as env:
        subprocess.run(["flwr", "run", ".", "--stream", "-c", run_config], cwd=ROOT, env=env, check=True, timeout=400)
        (bundle,) = (Path(env["FLWR_HOME"]) / "apps").iterdir()
        assert (bundle / "fedsketch" / "kernels" / "cuda_source.py").is_file()
        assert list((bundle / "fedsketch" / "kernels").rglob("*.nbi")), "the bundle's own kernels did not run"
    assert_same_run(tmp_path / "out", local, "flower")
