"""Evaluates any task, by the means of the scores that it gives each example."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.errors import FedsketchError
from fedsketch.problem.evaluation.base import Evaluation
from fedsketch.problem.evaluation.histograms import Logarithmic, Observed, Tally
from fedsketch.problem.evaluation.intervals import Metric, Metrics
from fedsketch.problem.scorer import Score, Scorer


class MeanScores(Evaluation):
    """`names` are among those that `score` gives. As on a test set, `log_perplexity` is reported as `perplexity`."""

    def __init__(self, score: Score, names: Sequence[str] = ("loss",), bound: float = 1) -> None:
        if not names:
            raise FedsketchError("an evaluation needs the name of at least one score")
        if isinstance(score, Scorer):  # users' other metrics may need a whole test set
            score = replace(score, metrics={name: each for name, each in score.metrics.items() if name in names})
        self._score, self._names = score, list(names)
        super().__init__([Logarithmic(-10, 40, 2, len(names) ** -0.5)] * len(names), len(names), bound)

    def _values(self, model: nn.Module, batch: Batch) -> Tensor:
        scores = self._score(model, batch)
        return torch.stack([scores[name].double().reshape(-1) for name in self._names], 1)

    def _observe(self, model: nn.Module, values: np.ndarray) -> list[Observed]:
        return [(column, np.zeros(len(values))) for column in values.T]

    def _metrics(self, model: nn.Module, tallies: list[Tally]) -> Metrics:
        metrics = {}
        for name, tally in zip(self._names, tallies, strict=True):
            mean = tally.mean(tally.points)
            if name == "log_perplexity":
                metrics["perplexity"] = Metric(np.exp(mean.clip(max=700)), 1)
            else:
                metrics[name] = Metric(mean, 0, 1) if name == "accuracy" else Metric(mean)
        return metrics
