"""Runs job after job while processes are killed and links fail. Whatever ends is started again, as by systemd."""

import contextlib
import functools
import json
import random
import shutil
import time
from collections import Counter
from pathlib import Path

from experiments.common import Row
from experiments.sites import witness
from experiments.sites.consortium import JOB, Consortium, made_up_table, quietly
from experiments.sites.relay import Relay

_SITES, _SUMS, _MOST_FAILURES = 4, 25, 3


class Trial:
    def __init__(self, folder: Path, stack: contextlib.ExitStack, seed: int, longest_silence: float) -> None:
        tables = [made_up_table(folder / f"{number}.csv", number) for number in range(_SITES)]
        self.group = group = stack.enter_context(contextlib.closing(Consortium(folder, tables, limit=50)))
        self._relays = {name: stack.enter_context(contextlib.closing(Relay(group.port))) for name in group.names}
        self._draw, self._longest_silence, self.faults = random.Random(seed), longest_silence, Counter[str]()
        for name, relay in self._relays.items():
            quietly(
                "roster", shutil.copy(group.roster, folder / f"{name}.toml"), "--address", f"127.0.0.1:{relay.port}"
            )
            self._start(name, "")

    def _start(self, name: str, out: str) -> None:
        folder = self.group.folder
        if name == "hub":
            return self.group.serve(*JOB, out=out)
        watch = functools.partial(witness.watch, folder / name)
        self.group.join(name, "--accept", "--wait", roster=folder / f"{name}.toml", before=watch)

    def _strike(self, out: str) -> None:
        site = self._draw.choice(self.group.names)
        fault = self._draw.choices(["server killed", "site killed", "link cut", "link silent"], [3, 3, 1, 1])[0]
        self.faults[fault] += 1
        if fault == "link cut":
            self._relays[site].cut()
        elif fault == "link silent":
            self._relays[site].silence(self._draw.uniform(0, self._longest_silence))
        else:
            self._start("hub" if fault == "server killed" else site, out)

    def _begun(self, out: str) -> int:
        journal = self.group.folder / out / "journal"
        return len(journal.read_bytes().partition(b"\n")[2]) if journal.exists() else 0

    def run(self, out: str, faults: int) -> bool:
        """Whether the run has finished. Each fault comes a moment after a random one of its sums has begun."""
        group = self.group
        self._start("hub", out)
        for sums in sorted(self._draw.randrange(_SUMS + 1) for _ in range(faults)):
            group.wait_for(lambda sums=sums: self._begun(out) >= sums or not group.processes["hub"].is_alive())  # type: ignore[misc]
            time.sleep(self._draw.uniform(0, 0.1))
            self._strike(out)
        for _ in range(_MOST_FAILURES):
            if group.exit_code("hub") == 0:
                return True
            self._start("hub", out)
        return False

    def is_shared(self, out: str) -> bool:
        """Whether every site has the server's model, and an epsilon that is no larger than the plan's."""
        model = (self.group.folder / out / "model.safetensors").read_bytes()
        return all(
            (copy / "summary.json").exists()
            and (copy / "model.safetensors").read_bytes() == model
            and json.loads((copy / "summary.json").read_bytes())["epsilon"]
            <= self.group.summary(out)["planned_epsilon"]
            for copy in (self.group.copy_at(name, out) for name in self.group.names)
        )


def measure(folder: Path, kills: int = 50, each: int = 3, seed: int = 0, longest_silence: float = 30) -> Row:
    """Runs with `each` faults, until there have been so many kills."""
    with contextlib.ExitStack() as stack:
        trial, runs, finished = Trial(folder, stack, seed, longest_silence), 0, []
        while trial.faults["server killed"] + trial.faults["site killed"] < kills:
            runs += 1
            finished += [f"run{runs}"] * trial.run(f"run{runs}", each)
    summaries = list(map(trial.group.summary, finished))
    return {
        **trial.faults,
        "runs": runs,
        "finished": len(finished),
        "at every site": sum(map(trial.is_shared, finished)),
        "evaluated": sum(bool(summary["held_out"]) for summary in summaries),
        "fewest updates": min((summary["updates"] for summary in summaries), default=0),
        **witness.verdict([folder / name for name in trial.group.names])._asdict(),
    }
