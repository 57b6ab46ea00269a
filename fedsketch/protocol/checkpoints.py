"""What lets a run go on after a crash: a journal of the rounds that were begun, and the latest checkpoint.

A round is in the journal, and on the disk, before any client is asked. A resumed run takes its weights from the
checkpoint and its next round from the journal, so rounds that were lost in between stay spent, and none is made twice.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch

from fedsketch.errors import FedsketchError
from fedsketch.protocol.server import Server
from fedsketch.protocol.setup import Setup

FORMAT = 1
JOURNAL, CHECKPOINT = "journal", "checkpoint.safetensors"


def write_whole(path: Path, data: bytes) -> None:
    """After a crash or a full disk, `path` holds what it held before or all of `data`."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _require_format(path: Path, version: object) -> None:
    if str(version) != str(FORMAT):
        raise FedsketchError(f"{path} is in format {version}, and this release reads format {FORMAT}")


def read_journal(out: Path) -> tuple[Setup, int]:
    """The run's setup, and how many rounds it has begun: a line of JSON, and then a byte for each."""
    try:
        header, newline, rounds = (out / JOURNAL).read_bytes().partition(b"\n")
        _require_format(out / JOURNAL, json.loads(header)["format"] if newline else None)
        return Setup.from_json(header), len(rounds)
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise FedsketchError(f"cannot read {out / JOURNAL}, so the epsilon that is spent is unknown: {error}") from None


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Two processes on one journal would each spend the rounds that are left."""
    try:
        held = filelock.FileLock(out / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise FedsketchError(f"another process is running in {out}") from None
    with held:
        yield


def begin_journal(out: Path, setup: Setup) -> None:
    header = {"format": FORMAT, "ledger": setup.settings.ledger is not None, **json.loads(setup.as_json())}
    write_whole(out / JOURNAL, json.dumps(header).encode() + b"\n")


def began_with_a_ledger(out: Path) -> bool:
    return bool(json.loads((out / JOURNAL).read_bytes().partition(b"\n")[0])["ledger"])


def spend_round(out: Path) -> None:
    with (out / JOURNAL).open("r+b", buffering=0) as file:
        file.seek(0, os.SEEK_END)
        file.write(b".")
        os.fsync(file.fileno())


def save(out: Path, server: Server, totals: dict[str, Any]) -> None:
    tensors = {name: x.cpu().contiguous() for name, x in server.export().items()}
    write_whole(
        out / CHECKPOINT, safetensors.torch.save(tensors, {"format": str(FORMAT), "totals": json.dumps(totals)})
    )


def restore(out: Path, server: Server) -> dict[str, Any]:
    """Returns the totals that were saved. Without a checkpoint the weights are the first ones."""
    path, totals = out / CHECKPOINT, {}
    if path.exists():
        try:
            with safetensors.safe_open(path, "pt") as file:
                _require_format(path, (file.metadata() or {}).get("format"))
                totals = json.loads(file.metadata()["totals"])
            server.restore(safetensors.torch.load(path.read_bytes()))
        except (OSError, safetensors.SafetensorError, KeyError) as error:
            raise FedsketchError(
                f"cannot read {path} ({error}): move it away to go on from the first weights"
            ) from None
    _, spent = read_journal(out)
    if not server.replica.round <= spent <= server.setup.plan.rounds:
        raise FedsketchError(f"{out / JOURNAL} does not fit its run, so the epsilon that is spent is unknown")
    server.replica.round = spent
    return totals
