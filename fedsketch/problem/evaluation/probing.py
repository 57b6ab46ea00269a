"""Finds out what a task's model predicts, from the shape and the types of an example, which are public."""

import torch
from torch import Tensor

from fedsketch.clipping.batches import mapped
from fedsketch.problem.outputs import predict
from fedsketch.problem.task import Task

_ROWS = 2
MOST_SCORES = 16


@torch.no_grad()
def outputs_of(task: Task) -> int | tuple[str, ...]:
    """As `Recipe.outputs` has it. A model that cannot be tried on rows of zeros is scored by its loss."""
    if task.recipe.outputs is not None:
        return task.recipe.outputs
    try:
        with torch.random.fork_rng(devices=[]):
            model = task.build_model().cpu().eval()
            rows = mapped(task.client_data(0), lambda x: torch.zeros(_ROWS, *x.shape[1:], dtype=x.dtype))
            return classes_on(task, model, rows) or tuple(task.score(model, rows))[:MOST_SCORES]
    except Exception:
        return ("loss",)


def classes_on(task: Task, model: torch.nn.Module, rows: tuple | dict) -> int | None:
    """The number of classes, or 1 for regression, judging by two rows."""
    try:
        outputs, targets = predict(model, rows)
    except Exception:
        return None
    if not isinstance(outputs, Tensor) or outputs.dim() > 2 or targets.numel() != _ROWS:
        return None
    if outputs.numel() == _ROWS:
        return task.recipe.one_output
    return None if targets.is_floating_point() else outputs.shape[1]
