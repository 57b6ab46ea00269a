"""A run's TensorBoard events: scalars, a layout that groups them, and the settings as hyperparameters."""

from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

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
    def __init__(self, out: Path, settings: dict[str, Any], round: int) -> None:
        self._events = SummaryWriter(str(out))
        if round:  # a resumed run has all this already
            return
        layout = {
            group: {title: ["Multiline", tags] for title, tags in charts.items()} for group, charts in _LAYOUT.items()
        }
        self._events.add_custom_scalars(layout)
        # TensorBoard takes its columns from one run, so all list the same. `add_hparams` would make a second run.
        values = {name.replace("_", "-"): value for name, value in settings.items()}
        values["compression"] = str(values.get("compression", 1))  # it may be `auto`
        for summary in hparams({name: values.get(name, 0) for name in _HYPERPARAMETERS}, dict.fromkeys(_COMPARED))[:2]:
            self._events._get_file_writer().add_summary(summary)

    def add(self, scalars: dict[str, float], round: int) -> None:
        for tag, value in scalars.items():
            self._events.add_scalar(tag, value, round)

    def close(self) -> None:
        self._events.close()
