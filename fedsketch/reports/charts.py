"""A run's TensorBoard events: scalars, a layout that groups them, and the settings as hyperparameters."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import custom_scalars, hparams

_LAYOUT = {
    "Result": {"Accuracy": ["test/accuracy"], "Loss": ["test/loss"], "Epsilon spent": ["privacy/.*epsilon"]},
    "Cost": {
        "Bytes a client in a round": ["bytes/upload", "bytes/download"],
        "Bytes a client so far": ["bytes/total"],
        "Seconds in a round": ["seconds/clients", "seconds/server"],
    },
    "Steering": {
        "Clip norm": ["clipping/norm"],
        "Compression": ["compression/ratio"],
        "Sketch error over noise": ["compression/sketch_error"],
    },
}
_HYPERPARAMETERS = (
    "task", "model", "method", "compression", "bits", "unit", "noise", "epsilon", "clients", "partition", "rounds",
    "batch-size", "clients-per-round", "local-steps", "optimizer", "lr", "clip-norm", "seed",
)  # fmt: skip
_COMPARED = ("test/accuracy", "test/loss", "privacy/epsilon", "bytes/total")


class Charts:
    """It writes in the caller's thread, where a full disk can be reported. `SummaryWriter` has a thread of its own."""

    def __init__(self, out: Path, settings: dict[str, Any], round: int) -> None:
        self._file = (out / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("xb")
        self._write(file_version="brain.Event:2")
        if round:  # a resumed run has all this already
            return
        layout = {
            group: {title: ["Multiline", tags] for title, tags in charts.items()} for group, charts in _LAYOUT.items()
        }
        self._write(summary=custom_scalars(layout))
        # TensorBoard takes its columns from one run, so all list the same. `add_hparams` would make a second run.
        values = {name.replace("_", "-"): value for name, value in settings.items()}
        values["compression"] = str(values.get("compression", 1))  # it may be `auto`
        for summary in hparams({name: values.get(name, 0) for name in _HYPERPARAMETERS}, dict.fromkeys(_COMPARED))[:2]:
            self._write(summary=summary)

    def add(self, scalars: dict[str, float], round: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(summary=Summary(value=values), step=round)

    def _write(self, **fields: Any) -> None:
        RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # which a write has raised already
            self._file.close()
