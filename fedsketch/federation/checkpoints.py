"""What lets a run go on after a crash: a journal of the rounds that were begun, and the latest checkpoint.

A round is in the journal, and on the disk, before any client is asked. A resumed run takes its weights from the
checkpoint and its next round from the journal, so rounds that were lost in between stay spent, and none is made twice.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch

from fedsketch.errors import FedsketchError
from fedsketch.federation import accounts
from fedsketch.federation.runs import Run
from fedsketch.federation.server import Server
from fedsketch.federation.setup import Setup

FORMAT, CHECKPOINT_FORMAT, STAGED_FORMAT = 1, 2, 2  # the last is of a journal whose plan has stages
JOURNAL, CHECKPOINT, RUN = "journal", "checkpoint.safetensors", "run.json"
_ROUND, _STAGE = b".", b"s"  # in the journal
_BLANK = "0" * 64  # stands in for a checkpoint's checksum while that is computed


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


def _require_format(path: Path, version: object, latest: int = FORMAT) -> None:
    if str(version) not in map(str, range(1, latest + 1)):
        raise FedsketchError(f"{path} is in format {version}, and this release reads format {latest}")


def read_journal(out: Path) -> tuple[bytes, int]:
    """The run's setup as a line of JSON, and how many rounds it has begun, each of which adds a byte."""
    try:
        header, newline, rounds = (out / JOURNAL).read_bytes().partition(b"\n")
        _require_format(out / JOURNAL, json.loads(header)["format"] if newline else None, STAGED_FORMAT)
        return header, len(rounds) - rounds.count(_STAGE)
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise unreadable_journal(out, error) from None


def unreadable_journal(out: Path, error: Exception) -> FedsketchError:
    return FedsketchError(f"cannot read {out / JOURNAL}, so the epsilon that is spent is unknown: {error}")


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Two processes on one journal would each spend the rounds that are left."""
    try:
        held = filelock.FileLock(out / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise FedsketchError(f"another process is running in {out}") from None
    with held:
        yield


def begin_journal(out: Path, setup: Setup, has_ledger: bool) -> None:
    header = {"format": STAGED_FORMAT if setup.plan.stages else FORMAT, "ledger": has_ledger, **json.loads(setup.text)}
    write_whole(out / JOURNAL, json.dumps(header).encode() + b"\n")


def began_with_a_ledger(out: Path) -> bool:
    return bool(json.loads((out / JOURNAL).read_bytes().partition(b"\n")[0])["ledger"])


def stages_begun(out: Path) -> int:
    """Stages are begun in the plan's order."""
    return (out / JOURNAL).read_bytes().partition(b"\n")[2].count(_STAGE)


def spend_round(out: Path, is_stage: bool = False) -> None:
    with (out / JOURNAL).open("r+b", buffering=0) as file:
        file.seek(0, os.SEEK_END)
        file.write(_STAGE if is_stage else _ROUND)
        os.fsync(file.fileno())


def read_run(out: Path) -> Run | None:
    """None for a run that has no id yet."""
    path = out / RUN
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_bytes())
        _require_format(path, fields["format"])
        nodes = (fields[name] and int(fields[name]) for name in ("exposed_to", "simulated_on"))
        return Run(bytes.fromhex(fields["id"]).hex(), int(fields["since"]), *nodes)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FedsketchError(
            f"cannot read {path} ({error}): move it away to go on without checking the ledgers, the data and the nodes"
        ) from None


def write_run(out: Path, run: Run) -> None:
    write_whole(out / RUN, json.dumps({"format": FORMAT, **dataclasses.asdict(run)}).encode() + b"\n")


def _with_checksum(data: bytes, old: str, new: str) -> bytes:
    return data.replace(f'"sha256":"{old}"'.encode(), f'"sha256":"{new}"'.encode(), 1)


def save(out: Path, server: Server, totals: dict[str, Any]) -> None:
    tensors = {name: x.cpu().contiguous() for name, x in server.export().items()}
    metadata = {"format": str(CHECKPOINT_FORMAT), "totals": json.dumps(totals), "sha256": _BLANK}
    data = safetensors.torch.save(tensors, metadata)
    write_whole(out / CHECKPOINT, _with_checksum(data, _BLANK, hashlib.sha256(data).hexdigest()))


def _load(path: Path, server: Server) -> dict[str, Any]:
    """Nothing reaches the server unless every byte of the file is as it was saved. Format 1 has no checksum."""
    remedy = "put back a good copy, or move it away to go on from the first weights"
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        data, version, checksum = path.read_bytes(), metadata.get("format"), metadata.get("sha256", "")
        if version not in ("1", str(CHECKPOINT_FORMAT)):
            raise FedsketchError(
                f"{path} is damaged or in format {version}, and this release reads formats 1 and {CHECKPOINT_FORMAT}"
            )
        checked = version != "1" or checksum
        if checked and hashlib.sha256(_with_checksum(data, checksum, _BLANK)).hexdigest() != checksum:
            raise FedsketchError(f"{path} is damaged, as its checksum does not match: {remedy}")
        server.restore(safetensors.torch.load(data))
        return json.loads(metadata["totals"])
    except (OSError, safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise FedsketchError(f"cannot read {path}, which may be damaged ({error}): {remedy}") from None


def _require_paid(out: Path, server: Server, ledger: Path | None) -> None:
    """A `ledger` that pays for all the clients must show the rounds that the checkpoint holds.

    This needs nothing but the run's folder, so it also works on another machine. Each node makes a closer check.
    """
    due = server.replica.applied - server.run.since
    if ledger is None or server.setup.plan.cohorts.partial or due <= 0:  # a round's cohort may be empty
        return
    if began_with_a_ledger(out) and not accounts.has_paid(ledger, server.run.id, due):
        raise accounts.another_ledger(ledger)


def restore(out: Path, server: Server, ledger: Path | None = None) -> dict[str, Any]:
    """Returns the totals that were saved. Without a checkpoint the weights are the first ones.

    Every start of a run passes through here, with the folder locked, so this also stores a new run's id.
    """
    totals = _load(out / CHECKPOINT, server) if (out / CHECKPOINT).exists() else {}
    _, spent = read_journal(out)
    if not server.replica.round <= spent <= server.setup.plan.rounds:
        raise FedsketchError(f"{out / JOURNAL} does not fit its run, so the epsilon that is spent is unknown")
    server.replica.round = spent
    if stored := read_run(out):
        server.run = stored
        _require_paid(out, server, ledger)
    else:
        server.run = dataclasses.replace(server.run, since=spent)
        write_run(out, server.run)
    return totals
