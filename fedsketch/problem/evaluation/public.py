"""The evaluation's metrics and curves on a public test set, where they need no noise."""

from typing import Any

import torch
from torch import nn

from fedsketch.clipping.batches import size_of
from fedsketch.problem import outputs
from fedsketch.problem.evaluation.choice import evaluation_for
from fedsketch.problem.evaluation.outputs import evaluating
from fedsketch.problem.evaluation.probing import classes_on
from fedsketch.problem.scorer import rows_for
from fedsketch.problem.task import Task


@torch.no_grad()
def on_test_set(task: Task, model: nn.Module) -> dict[str, Any] | None:
    """As `as_data` gives them. None without a test set, or unless the model predicts one class or number for a row."""
    recipe, data = task.recipe, task.test_data
    if data is None or size_of(data) < 2:
        return None
    with evaluating(model):
        classes = recipe.outputs or classes_on(task, model, rows_for(model, data, 0, 2))
        if not isinstance(classes, int):
            return None
        predict = recipe.in_label_units or outputs.predict
        evaluation = evaluation_for(task.score, classes=classes, scale=recipe.label_scale, predict=predict)
        return evaluation.on_public(model, data)
