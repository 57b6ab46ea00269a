"""Times whole processes, as a user would."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

RUN = "--task fashion-mnist --compression 256"


def fedsketch_run(flags: Sequence[str], out: Path) -> list[str]:
    return [sys.executable, "-m", "fedsketch", "run", *flags, "--out", str(out)]


def timed(command: Sequence[str], threads: int, environment: Mapping[str, str] = os.environ) -> tuple[float, float]:
    """The seconds from its start to its exit, and the CPU seconds of it and its children."""
    began, before = time.perf_counter(), os.times()
    done = subprocess.run(command, env={**environment, "OMP_NUM_THREADS": str(threads)}, capture_output=True, text=True)
    seconds, after = time.perf_counter() - began, os.times()
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return seconds, after.children_user + after.children_system - before.children_user - before.children_system
