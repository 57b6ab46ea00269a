"""A server and its sites on one machine, each a process of its own that runs the real command."""

import contextlib
import io
import json
import multiprocessing
import os
import random
import socket
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from fedsketch.cli import main

# Processes are forked from one that has imported these, so that one starts in a fraction of a second.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["experiments.sites.preloaded"])
JOB = ["--task", "csv", "--label", "ill", "--classes", "no,yes", "--epsilon", "3"]
_PATIENCE = 500


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def made_up_table(path: Path, seed: int, rows: int = 400) -> Path:
    """Older patients are more often ill."""
    draw = random.Random(seed)
    ages = [draw.gauss(50, 10) for _ in range(rows)]
    lines = (f"{age:.0f},{draw.gauss(75, 15):.1f},{'yes' if age > draw.gauss(50, 4) else 'no'}\n" for age in ages)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("age,weight,ill\n" + "".join(lines), encoding="utf-8")
    return path


def quietly(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if code := main(list(map(str, words))):
            raise RuntimeError(f"fedsketch {words[0]} has exited with {code}")


def _command(words: list[str], log: Path, before: Callable[[], None] | None) -> None:
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ["XDG_STATE_HOME"] = str(log.parent / "state" / log.stem)
    if before:
        before()
    sys.exit(main(words))


class Consortium:
    """Makes the folder `hub`, and one for each of `data`. Closing it kills the processes that it has started."""

    def __init__(self, folder: Path, data: Sequence[Path | None], limit: float = 8, host: str = "127.0.0.1") -> None:
        self.folder, self.port = folder, free_port()
        self.names = [f"site{number:02}" for number in range(len(data))]
        self.roster, self.processes = folder / "hub" / "roster.toml", dict[str, BaseProcess]()
        for name, path in zip(self.names, data, strict=True):
            quietly("init", "site", folder / name, "--epsilon", limit, *["--data-dir", path] * bool(path))
        cards = [folder / name / f"{name}.card" for name in self.names]
        quietly("init", "server", folder / "hub", "--address", f"{host}:{self.port}", *cards)

    def start(self, name: str, *words: object, before: Callable[[], None] | None = None) -> None:
        """`before` runs in the new process."""
        self.kill(name)
        self.processes[name] = _FORKS.Process(target=_command, args=(list(map(str, words)), self._log(name), before))
        self.processes[name].start()

    def serve(self, *flags: object, out: str = "run", before: Callable[[], None] | None = None) -> None:
        self.start("hub", "serve", self.folder / "hub", *flags, "--out", self.folder / out, before=before)

    def join(
        self, name: str, *flags: str, roster: Path | None = None, before: Callable[[], None] | None = None
    ) -> None:
        self.start(name, "join", self.folder / name, roster or self.roster, *flags, before=before)

    def kill(self, name: str) -> None:
        if process := self.processes.pop(name, None):
            process.kill()
            process.join()

    def close(self) -> None:
        for name in list(self.processes):
            self.kill(name)

    def _log(self, name: str) -> Path:
        return self.folder / f"{name}.out"

    def output(self, name: str) -> str:
        return self._log(name).read_text(encoding="utf-8") if self._log(name).exists() else ""

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError("\n".join(f"{name}:\n{self.output(name)[-2000:]}" for name in self.processes))
            time.sleep(0.02)

    def exit_code(self, name: str) -> int | None:
        self.wait_for(lambda: not self.processes[name].is_alive())
        return self.processes[name].exitcode

    def require_success(self, *names: str) -> None:
        for name in names or list(self.processes):
            if code := self.exit_code(name):
                raise RuntimeError(f"{name} has exited with {code}:\n{self.output(name)[-3000:]}")

    def summary(self, out: str = "run") -> dict[str, Any]:
        return json.loads((self.folder / out / "summary.json").read_bytes())

    def copy_at(self, name: str, out: str = "run") -> Path:
        """A site's own folder of the run that the server has in `out`."""
        return self.folder / name / "runs" / json.loads((self.folder / out / "run.json").read_bytes())["id"]
