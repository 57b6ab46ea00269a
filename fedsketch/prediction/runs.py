"""Opens a run's folder. It may come from anyone, so no code is imported and no path is followed on its word."""

from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.prediction import pictures, tables
from fedsketch.prediction.predictor import Predictor
from fedsketch.reports import folder
from fedsketch.settings import read_file
from fedsketch.tasks.classification import DATA_SETS

_OPENERS = {"csv": tables.of_run, "images": pictures.of_run}


def load(run: str | Path) -> Predictor:
    """The model of a finished run on tables or pictures. The run's folder is all that is needed."""
    run = Path(run).expanduser()
    folder.require_finished(run)
    stored = read_file(run / folder.SETTINGS)
    task, model = str(stored.get("task")), str(stored.get("model"))
    if stored.get("rounds") == 0:
        raise FedsketchError(f"{run} describes the data, and holds no trained model: train one with fedsketch run")
    if task not in _OPENERS and task not in DATA_SETS:
        raise FedsketchError(
            f"predict serves tables and pictures, and {run} has task {task!r}: build its model in Python, and load "
            f"{folder.MODEL} into it, which is a plain state dict"
        )
    predictor = _OPENERS[task](run, model) if task in _OPENERS else pictures.built_in(task, model)
    folder.load_weights(run, predictor.model)
    predictor.model.eval()
    return predictor
