"""tables.safetensors (docs/formats.md): a finished run as a table for each hash, and how to read them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch

from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.checkpoints import write_whole
from fedsketch.federation.held import HeldReplica
from fedsketch.federation.replica import Replica
from fedsketch.methods.base import Tensors
from fedsketch.reports.outline import Outline

FILE, FORMAT = "tables.safetensors", "1"


class Shipped(NamedTuple):
    setup: str  # the settings, without paths, and the plan
    files: dict[str, bytes]  # the task's public ones
    replica: Tensors


def save(out: Path, replica: Replica, outline: Outline, files: Mapping[str, bytes]) -> None:
    """Only if the tables make up the model, and are the smaller way to store it."""
    if not isinstance(replica, HeldReplica):
        return
    tables = replica.tables
    if not tables.is_whole or len(tables.rounded) * tables.bytes_each > tables.bytes_of_weights:
        return
    settings = {name.replace("_", "-"): value for name, value in outline.settings.items()}
    setup = json.dumps({"settings": settings, "plan": replica.setup.plan.as_stored()})
    tensors = wire.prefixed("replica", {name: x.cpu().contiguous() for name, x in replica.for_a_start().items()})
    tensors |= wire.prefixed("file", {name: wire.pack_bytes(data) for name, data in files.items()})
    write_whole(out / FILE, safetensors.torch.save(tensors, {"format": FORMAT, "setup": setup}))


def read(path: Path) -> Shipped:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if "setup" not in metadata:
            raise FedsketchError(f"{path} does not hold a run's tables: those are in its {FILE}")
        if (version := metadata.get("format")) != FORMAT:
            raise FedsketchError(f"{path} is in format {version}, and this release reads format {FORMAT}")
        tensors = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise FedsketchError(f"cannot read the tables in {path}: {error}") from None
    files = wire.files_in(wire.Message(wire.Kind.START, 0, tensors))
    return Shipped(metadata["setup"], files, wire.under("replica", tensors))
