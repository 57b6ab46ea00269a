"""A model's metrics on a task's test set."""

import math
from dataclasses import replace

import torch
from torch import nn

from fedsketch.clipping.batches import Batch, size_of
from fedsketch.clipping.writes import buffers_kept
from fedsketch.problem.evaluation.outputs import evaluating
from fedsketch.problem.scorer import MOST_ROWS, Score, Scorer, mean_of, rows_for
from fedsketch.problem.task import Task


def _means(score: Score, model: nn.Module, data: Batch) -> dict[str, float]:
    scores = [score(model, rows_for(model, data, start, MOST_ROWS)) for start in range(0, size_of(data), MOST_ROWS)]
    return {name: mean_of([each[name] for each in scores]) for name in scores[0]}


@torch.no_grad()
def mean_scores(task: Task, model: nn.Module) -> dict[str, float]:
    """Each metric over the whole test set. Empty if there is none."""
    score, data = task.score, task.test_data
    if data is None:
        return {}
    with evaluating(model), buffers_kept(model):
        scores = score.over(model, data) if isinstance(score, Scorer) else _means(score, model, data)
    if "log_perplexity" in scores:
        scores["perplexity"] = math.exp(min(scores.pop("log_perplexity"), 700))
    return scores


def for_loss_alone(task: Task) -> Task:
    """The task without users' other metrics, which may be slow, or undefined on a sample of the test set."""
    if not isinstance(task.score, Scorer):
        return task
    kept = {name: metric for name, metric in task.score.metrics.items() if name == "loss"}
    return replace(task, score=replace(task.score, metrics=kept))
