"""Opens a run's folder. It may come from anyone, so no code is imported on its word.

The only name that is followed is that of a pretrained model, where the folder has no copy of it.
"""

from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.prediction import pictures, pretrained, tables
from fedsketch.prediction.predictor import Predictor
from fedsketch.reports import folder
from fedsketch.settings import OF_TEXT, read_file
from fedsketch.tasks.classification import DATA_SETS
from fedsketch.tasks.pretrained import hub

_OPENERS = {"csv": tables.of_run, "images": pictures.of_run}


def load(run: str | Path) -> Predictor:
    """The model of a finished run on tables, pictures or a column of text."""
    run = Path(run).expanduser()
    folder.require_finished(run)
    stored = read_file(run / folder.SETTINGS)
    task, model = str(stored.get("task")), str(stored.get("model"))
    if stored.get("rounds") == 0:
        raise FedsketchError(f"{run} describes the data, and holds no trained model: train one with fedsketch run")
    is_pretrained = hub.is_named(model) and task in (*_OPENERS, *OF_TEXT)
    if is_pretrained:
        predictor = pretrained.of_run(run, stored)
    elif task in _OPENERS:
        predictor = _OPENERS[task](run, model)
    elif task in DATA_SETS:
        predictor = pictures.built_in(task, model)
    else:
        raise FedsketchError(
            f"predict serves tables and pictures, and {run} has task {task!r}: build its model in Python, and load "
            f"{folder.MODEL} into it, which is a plain state dict"
        )
    folder.load_weights(run, predictor.model, is_pretrained)
    predictor.model.eval()
    return predictor
