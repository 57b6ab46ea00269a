"""`fedsketch evaluate`: scores the model of a finished run, without any client's data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsketch.config.devices import pick_device
from fedsketch.errors import FedsketchError
from fedsketch.problem.evaluation.public import completed, on_test_set
from fedsketch.problem.scoring import mean_scores
from fedsketch.reports import folder
from fedsketch.settings import OWN_FILES, parse, read_file
from fedsketch.tasks import schemas
from fedsketch.tasks.registry import WITH_SCHEMA, load_task, without_clients


def evaluate(run_folder: Path, overrides: Mapping[str, Any]) -> dict[str, float]:
    """Each metric over the test set: the run's own, or the one that `overrides` names."""
    folder.require_finished(run_folder)
    settings = parse({**read_file(run_folder / folder.SETTINGS), "device": "auto"}, overrides)
    if settings.rounds == 0:
        raise FedsketchError(f"{run_folder} describes the data, and holds no trained model")
    if settings.task == "python":
        raise FedsketchError(f"{run_folder} was trained from Python: name its task with --task package.module:function")
    if settings.task in OWN_FILES:
        settings = without_clients(settings)
    files = schemas.stored_in(run_folder)
    if settings.task in WITH_SCHEMA and not files:
        raise FedsketchError(f"{run_folder} has no {schemas.FILE}, which says how the model reads its inputs")
    task = load_task(settings, files, device=lambda: pick_device(settings.device))
    if task.test_data is None:
        advice = ": give --test-data" if settings.task in OWN_FILES else ""
        raise FedsketchError(f"task {settings.task} has no test set{advice}")
    model, device = task.build_model(), pick_device(settings.device)
    folder.load_weights(run_folder, model, task.recipe.reloads_frozen)
    return completed(mean_scores(task, model.to(device)), on_test_set(task, model))


def main(run: Path, overrides: dict[str, str]) -> None:
    for name, value in evaluate(run.expanduser(), overrides).items():
        print(f"{name} {value:.6g}")
