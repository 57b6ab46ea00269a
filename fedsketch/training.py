"""Training from Python, on the local engine."""

import dataclasses
import json
import warnings
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from fedsketch.clipping.model import require_module
from fedsketch.config.plugins import with_names
from fedsketch.engines import local
from fedsketch.errors import FedsketchError
from fedsketch.federation.checkpoints import JOURNAL
from fedsketch.problem.metrics import Metric
from fedsketch.problem.outputs import OutputFn
from fedsketch.problem.scorer import with_metrics
from fedsketch.problem.task import Task
from fedsketch.reports import folder
from fedsketch.reports.history import OnRound
from fedsketch.settings import OF_NAMED_TASKS, Settings, flag_name, parse

# For each module that `train` has changed: the run's folder, and a fingerprint of the weights that it left.
_TRAINED: weakref.WeakKeyDictionary[nn.Module, tuple[Path, list[float]]] = weakref.WeakKeyDictionary()


def train(
    model: nn.Module | Task,
    client_datasets: Sequence[Any] | Mapping[str, Any] | None = None,
    loss_fn: OutputFn | None = None,
    *,
    test_dataset: Any = None,
    metrics: Mapping[str, Metric] | None = None,
    person_ids: Sequence[Any] | Mapping[str, Any] | None = None,
    on_round: OnRound | None = None,
    quiet: bool = False,
    rerun: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains `model` in place, by default at epsilon 3 for each example, and returns the run's summary.

    The first arguments are those of `Task.from_datasets`. Or `model` is a `Task`, to which `metrics` are added; its
    trained weights are then in the run's folder. `settings` are the command's, with `_` for `-`; `method` and
    `optimizer` may also be classes or objects.

    `on_round` gets a dict after each round: `round` (from 1), the `epsilon` and `bytes` so far, and the metrics if the
    round was evaluated. If it returns true, the run is finished there. `quiet` prints nothing but warnings. With
    `rerun`, an `out` that holds a run is left alone, and this run goes beside it.

    The summary is that of summary.json, and its `out` is the run's folder. A run that `stop_after` stops leaves `model`
    as it was, and returns only `out`.
    """
    settings, objects = with_names(settings)
    parsed = parse(settings)
    if idle := [name for name in OF_NAMED_TASKS if name in parsed.model_fields_set]:
        raise FedsketchError(f"train runs your own objects in this process, so it takes no {flag_name(idle[0])}")
    if on_round is not None and not callable(on_round):
        raise FedsketchError(f"on_round must be a function of one dict, not a {type(on_round).__name__}")
    if isinstance(model, Task):
        if any(given is not None for given in (client_datasets, loss_fn, test_dataset, person_ids)):
            raise FedsketchError("a Task has its own data and loss: leave out client_datasets, loss_fn, test_dataset")
        score = model.score if metrics is None else with_metrics(model.score, metrics)
        task = dataclasses.replace(model, score=score, train_size=parsed.examples or model.train_size)
    else:
        require_module(model)
        if client_datasets is None:
            raise FedsketchError("train needs a model with client_datasets and loss_fn, or a Task")
        task = Task.from_datasets(
            model, client_datasets, loss_fn, test_dataset, metrics, parsed.examples, person_ids=person_ids
        )
    parsed = parsed.model_copy(update={"task": "python", "out": _folder_for(parsed, rerun)})
    if isinstance(model, nn.Module):
        _warn_if_trained(model, parsed)
    out = local.run(parsed, task, objects, on_round=on_round, quiet=quiet).out
    if not (out / folder.SUMMARY).exists():
        return {"out": str(out)}
    if isinstance(model, nn.Module):
        model.load_state_dict(safetensors.torch.load_file(out / folder.MODEL))
        _TRAINED[model] = out, _fingerprint(model)
    return json.loads((out / folder.SUMMARY).read_text(encoding="utf-8")) | {"out": str(out)}


def _folder_for(settings: Settings, rerun: bool) -> Path | None:
    out = settings.out
    if rerun and settings.resume:
        raise FedsketchError("resume goes on with a run and rerun starts another, so give only one of them")
    if out is None or settings.resume or not folder.holds_a_run(out):
        return out
    if not rerun:
        raise FedsketchError(
            f"{out} already holds a run, which is never overwritten. Pass resume=True to finish it or fetch its "
            "result, or rerun=True to train again in a new folder, which spends epsilon again"
        )
    beside = folder.beside(out)
    cost = ". On the same data it spends epsilon again, and each summary counts only its own run" * settings.privacy
    warnings.warn(f"{out} holds an earlier run, so this one goes to {beside}{cost}", stacklevel=3)
    return beside


def _fingerprint(model: nn.Module) -> list[float]:
    return [float(p.detach().norm()) for p in model.parameters() if p.requires_grad]


def _warn_if_trained(model: nn.Module, settings: Settings) -> None:
    """A notebook cell that is run again passes the module that it trained the last time."""
    if model not in _TRAINED or (settings.resume and settings.out and (settings.out / JOURNAL).exists()):
        return
    out, fingerprint = _TRAINED[model]
    if fingerprint == _fingerprint(model):
        cost = ", and its epsilon does not count what that one spent" * settings.privacy
        warnings.warn(
            f"this run starts from the weights that the run in {out} left in the model{cost}. To start afresh, build "
            "the model again or pass a Task",
            stacklevel=3,
        )
