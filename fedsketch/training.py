"""Training from Python, on the local engine."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
from torch import nn

from fedsketch.clipping.model import require_module
from fedsketch.engines import local
from fedsketch.errors import FedsketchError
from fedsketch.protocol.objective import OutputFn
from fedsketch.protocol.settings import OF_NAMED_TASKS, parse, spelled
from fedsketch.protocol.task import Task
from fedsketch.reports import folder


def train(
    model: nn.Module,
    client_datasets: Sequence[Any] | Mapping[str, Any],
    loss_fn: OutputFn,
    *,
    test_dataset: Any = None,
    metrics: Mapping[str, OutputFn] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains `model` in place, by default at epsilon 3 for each example, and returns the run's summary.

    The arguments are those of `Task.from_datasets`, and `settings` are the command's, with `_` for `-`. The summary
    is that of summary.json, and its `out` is the run's folder. A run that `stop_after` ends early leaves `model` as
    it was, and returns only `out`.
    """
    require_module(model)
    parsed = parse(settings)
    if idle := [name for name in OF_NAMED_TASKS if name in parsed.model_fields_set]:
        raise FedsketchError(f"train runs your own objects in this process, so it takes no {spelled(idle[0])}")
    task = Task.from_datasets(model, client_datasets, loss_fn, test_dataset, metrics, parsed.examples)
    out = local.run(parsed.model_copy(update={"task": "python"}), task).out
    if not (out / folder.SUMMARY).exists():
        return {"out": str(out)}
    model.load_state_dict(safetensors.torch.load_file(out / folder.MODEL))
    return json.loads((out / folder.SUMMARY).read_text(encoding="utf-8")) | {"out": str(out)}
