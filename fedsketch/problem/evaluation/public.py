"""The evaluation's metrics and curves on a public test set, where they need no noise."""

import logging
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

_LOG = logging.getLogger(__name__)


def completed(metrics: dict[str, float], *evaluations: dict[str, Any] | None) -> dict[str, float]:
    """Adds the metrics that are lacking, each from the first evaluation that has it."""
    metrics = dict(metrics)
    for evaluation in filter(None, evaluations):
        for name, value in evaluation["metrics"].items():
            metrics.setdefault(name, value)
    return metrics


def on_test_set(task: Task, model: nn.Module) -> dict[str, Any] | None:
    """As `as_data` gives them. None without a test set, or unless the model predicts one class or number for a row."""
    try:
        return _on_test_set(task, model)
    except Exception as error:  # this runs the user's model, and no error here may cost a run its result
        _LOG.warning("the test set gets only the task's own metrics, as the others failed: %r", error)
        return None


@torch.no_grad()
def _on_test_set(task: Task, model: nn.Module) -> dict[str, Any] | None:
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
