"""Times the rounds of an MPI run from outside, by its journal, which grows by a byte as each round begins."""

import contextlib
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from experiments.link.network import TCP_ONLY, Star
from fedsketch.federation import checkpoints

_FEWEST_ROUNDS = 3
_PATIENCE = 600  # seconds for a round


class Running:
    def __init__(self, process: subprocess.Popen, folder: Path) -> None:
        self._process, self._journal, self._log = process, folder / "run" / checkpoints.JOURNAL, folder / "log"

    def _begun(self) -> int:
        return len(self._journal.read_bytes().partition(b"\n")[2]) if self._journal.exists() else 0

    def next_round(self) -> int:
        """Waits until one begins."""
        before, deadline = self._begun(), time.monotonic() + _PATIENCE
        while (begun := self._begun()) == before:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"the MPI run ended or stalled before it was timed:\n{self._log.read_text()[-3000:]}")
            time.sleep(0.005)
        return begun

    def pace(self, seconds: float, network: Star | None) -> dict[str, float]:
        """Of the whole rounds that fill `seconds`, with the bytes that a link carried in each."""
        last = first = self.next_round()
        began, before = time.monotonic(), network.carried() if network else None
        while last - first < _FEWEST_ROUNDS or time.monotonic() - began < seconds:
            last = self.next_round()
        pace = {"timed_rounds": last - first, "seconds_a_round": (time.monotonic() - began) / (last - first)}
        if network and before:
            for way, start, end in zip(("upload", "download"), before, network.carried(), strict=True):
                pace[f"{way}_bytes_on_link"] = (end - start) / (last - first)
        return pace


@contextlib.contextmanager
def running(config: Path, clients: int, network: Star | None) -> Iterator[Running]:
    """A rank for the server and one for each client, past their first rounds. Nothing is scored."""
    scripts = sysconfig.get_path("scripts")
    env = os.environ | {"OMP_NUM_THREADS": "1", "PATH": scripts + os.pathsep + os.environ["PATH"]}
    with tempfile.TemporaryDirectory(prefix="fedsketch-") as name, Path(name, "log").open("w") as log:
        rank = [sys.executable, "-m", "fedsketch.client", "--config", str(config), "--out", f"{name}/run"]
        rank += ["--rounds", "10000", "--eval-every", "10000"]
        command = ["mpirun", "-n", str(clients + 1), *rank]
        if network:
            ranks = [word for r in range(clients + 1) for word in (":", "-n", "1", *network.inside(r), *rank)]
            command, env = [*network.inside(0), "mpirun", "-iface", "lo", *ranks[1:]], env | TCP_ONLY
        process = psutil.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            run = Running(process, Path(name))
            while run.next_round() <= _FEWEST_ROUNDS:
                pass
            yield run
        finally:
            family = [*process.children(recursive=True), process] if process.poll() is None else []
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(family, timeout=5)
