"""A model's metrics on a task's test set."""

import math

import torch
from torch import nn

from fedsketch.clipping.batches import mapped, size_of, take
from fedsketch.protocol.task import Task

_BATCH = 1000


@torch.no_grad()
def mean_scores(task: Task, model: nn.Module) -> dict[str, float]:
    """Empty if there is no test set."""
    if task.test_data is None:
        return {}
    device, training = next(model.parameters()).device, model.training
    pieces = (take(task.test_data, slice(start, start + _BATCH)) for start in range(0, size_of(task.test_data), _BATCH))
    scores = [task.score(model.eval(), mapped(piece, lambda x: x.to(device))) for piece in pieces]
    model.train(training)
    means = {name: float(torch.cat([score[name] for score in scores]).double().mean()) for name in scores[0]}
    if "log_perplexity" in means:
        means["perplexity"] = math.exp(min(means.pop("log_perplexity"), 700))
    return means
