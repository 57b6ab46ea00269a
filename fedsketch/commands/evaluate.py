"""`fedsketch evaluate`: scores the model of a finished run, without any client's data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from fedsketch.config.devices import pick_device
from fedsketch.errors import FedsketchError
from fedsketch.problem.scoring import mean_scores
from fedsketch.reports.folder import MODEL, SETTINGS
from fedsketch.settings import OWN_FILES, parse, read_file
from fedsketch.tasks import schemas
from fedsketch.tasks.registry import WITH_SCHEMA, load_task, without_clients


def evaluate(run_folder: Path, overrides: Mapping[str, Any]) -> dict[str, float]:
    """The mean of each metric over the test set: the run's own, or the one that `overrides` names."""
    for name in (SETTINGS, MODEL):
        if not (run_folder / name).is_file():
            raise FedsketchError(f"{run_folder} is not a finished run: it has no {name}")
    settings = parse({**read_file(run_folder / SETTINGS), "device": "auto"}, overrides)
    if settings.task == "python":
        raise FedsketchError(f"{run_folder} was trained from Python: name its task with --task package.module:function")
    if settings.task in OWN_FILES:
        settings = without_clients(settings)
    files = schemas.stored_in(run_folder)
    if settings.task in WITH_SCHEMA and not files:
        raise FedsketchError(f"{run_folder} has no {schemas.FILE}, which says how the model reads its inputs")
    task = load_task(settings, files)
    if task.test_data is None:
        advice = ": give --test-data" if settings.task in OWN_FILES else ""
        raise FedsketchError(f"task {settings.task} has no test set{advice}")
    model, device = task.build_model(), pick_device(settings.device)
    try:
        model.load_state_dict(safetensors.torch.load_file(run_folder / MODEL))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        reason = " ".join(str(error).split())[:300]
        raise FedsketchError(f"cannot load {run_folder / MODEL} into the task's model: {reason}") from None
    return mean_scores(task, model.to(device))


def main(run: Path, overrides: dict[str, str]) -> None:
    for name, value in evaluate(run.expanduser(), overrides).items():
        print(f"{name} {value:.6g}")
