"""The Flower simulation that the command starts keeps the user's caches, and leaves nothing behind."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from fedsketch.cli import main
from fedsketch.engines.flower import launcher
from tests.processes import PATIENCE, kill, marked, rounds_begun, start, wait_for


@pytest.mark.parametrize(
    ("own", "cache"),
    [
        ({}, Path.home() / ".triton" / "cache"),
        ({"TRITON_HOME": "/fast"}, Path("/fast/.triton/cache")),
        ({"TRITON_CACHE_DIR": "/kernels"}, Path("/kernels")),
    ],
)
def test_tritons_cache_stays_where_it_is(tmp_path, monkeypatch, own, cache):
    others = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    monkeypatch.setattr(os, "environ", others | own)
    assert Path(launcher._environment(tmp_path)["TRITON_CACHE_DIR"]) == cache


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.engine
def test_a_killed_command_leaves_no_process_and_no_home_and_its_run_goes_on(tmp_path):
    out, log, temporary = tmp_path / "out", tmp_path / "log", tmp_path / "tmp"
    temporary.mkdir()
    command = [sys.executable, "-m", "fedsketch", "run", "--engine=flower", "--out=out", "--clients=2"]
    command += ["--rounds=5000", "--noise-multiplier=20", "--device=cpu"]
    # Ray's sockets need a short path.
    process = start(command, tmp_path, log, TMPDIR=str(temporary), RAY_TMPDIR="/tmp")
    family = []
    try:
        wait_for(lambda: rounds_begun(out) >= 2, process, log)
        family = psutil.Process(process.pid).children(recursive=True) + marked(tmp_path)
        (home,) = temporary.glob("fedsketch-*")
        assert "raylet" in {member.name() for member in family if running(member)}
        process.send_signal(signal.SIGKILL)
        process.wait()
        deadline = time.monotonic() + PATIENCE
        while any(map(running, family + marked(tmp_path))) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not any(map(running, family + marked(tmp_path))) and not home.exists()
    finally:
        kill(family + marked(tmp_path))
    spent = rounds_begun(out)
    assert main(["run", "--resume", f"--out={out}", f"--stop-after={spent + 1}"]) == 0
    assert rounds_begun(out) == spent + 1 < 5000
