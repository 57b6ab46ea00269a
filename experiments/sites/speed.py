"""What the link costs on loopback."""

import contextlib
import functools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from experiments.common import Row
from experiments.sites.consortium import JOB, Consortium, made_up_table
from fedsketch.federation.clients import Clients
from fedsketch.federation.server import Server

_WARM_UP = 5  # rounds


def _note_rounds(file: Path, owner: type, method: str) -> None:
    """Each call of the method adds a line with the time, and with the CPU time of this process and all its threads."""
    real, lines = getattr(owner, method), file.open("w", buffering=1, encoding="utf-8")

    def noted(*args: Any) -> Any:
        lines.write(json.dumps([time.monotonic(), time.process_time()]) + "\n")
        return real(*args)

    setattr(owner, method, noted)


def _timer(file: Path, is_server: bool) -> Callable[[], None]:
    return functools.partial(_note_rounds, file, *((Server, "open_round") if is_server else (Clients, "_enter_round")))


def _per_round(files: Sequence[Path]) -> Row:
    """The first file is the server's."""
    notes = [[json.loads(line) for line in file.read_text().splitlines()][_WARM_UP:] for file in files]
    return {
        "ms": 1e3 * statistics.median(b[0] - a[0] for a, b in zip(notes[0], notes[0][1:], strict=False)),
        "CPU ms": sum(1e3 * (own[-1][1] - own[0][1]) / (len(own) - 1) for own in notes),
    }


def _deployed(group: Consortium, job: Sequence[object]) -> Row:
    files = [group.folder / f"{name}.times" for name in ("hub", *group.names)]
    group.serve(*job, before=_timer(files[0], True))
    for name, file in zip(group.names, files[1:], strict=True):
        group.join(name, "--accept", before=_timer(file, False))
    group.require_success()
    return _per_round(files) | {"accuracy": group.summary()["accuracy"]}


def _local(group: Consortium, out: str, job: Sequence[object]) -> Row:
    file = group.folder / f"{out}.times"
    group.start(out, "run", *job, "--clients", len(group.names), "--out", group.folder / out, before=_timer(file, True))
    group.require_success(out)
    return _per_round([file]) | {"accuracy": group.summary(out)["accuracy"]}


def against_local(folder: Path, sites: int, job: Sequence[object]) -> Row:
    """A round's time on the link, and on the local engine with the same secure sum and with server noise."""
    with contextlib.closing(Consortium(folder, [None] * sites)) as group:
        return {
            "sites": _deployed(group, job),
            "local": _local(group, "signed", [*job, "--noise", "shared", "--secure-sum", "signed"]),
            "local, server noise": _local(group, "central", job),
        }


def many(folder: Path, sites: int) -> Row:
    tables = [made_up_table(folder / f"{number}.csv", number, 100) for number in range(sites)]
    with contextlib.closing(Consortium(folder, tables)) as group:
        began = time.monotonic()
        row = _deployed(group, JOB) | {"seconds": time.monotonic() - began, "metrics": group.summary()["metrics"]}
        return row | {"sites with the result": sum((group.copy_at(x) / "summary.json").exists() for x in group.names)}
