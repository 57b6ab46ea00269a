"""The whole runs of `test_runs.py`, on the pretend GPU, in a process of their own."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run for real")
def test_no_run_mixes_devices():
    pytest.importorskip("triton")
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    files = ["tests/gpu/test_runs.py", "tests/gpu/pretend_control.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.gpu.pretend", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout) and "skipped" not in done.stdout, done.stdout
