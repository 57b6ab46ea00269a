"""Evaluates a model that predicts one number."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.problem import outputs
from fedsketch.problem.evaluation import figures
from fedsketch.problem.evaluation.base import Curves, Evaluation
from fedsketch.problem.evaluation.classes import Predict
from fedsketch.problem.evaluation.histograms import Binned, Histogram, Logarithmic, Observed, Tally
from fedsketch.problem.evaluation.intervals import Metric, Metrics

Scale = Callable[[nn.Module], tuple[float, float]]  # the label's rough centre and spread, which must be public

_MOST_ERROR = 3  # spreads, in the curve


class Regression(Evaluation):
    """Without a `scale` the intervals are wider, and there is no curve of observed against predicted values."""

    def __init__(self, scale: Scale | None = None, bound: float = 1, predict: Predict = outputs.predict) -> None:
        self._scale, self._predict = scale, predict
        histograms: list[Histogram] = [Logarithmic(-20, 40, 4, 0.4**0.5, False), Logarithmic(-20, 40, 12, 0.6**0.5)]
        if scale:
            histograms = [Logarithmic(-8, 10, 4, 0.4**0.5, False), Logarithmic(-3, 10, 4, 0.4**0.5)]
            histograms.append(Binned(np.arange(-32, 33) / 8, (0.2**0.5, 0.2**0.5)))
        super().__init__(histograms, 2, bound)

    def _centre_and_spread(self, model: nn.Module) -> tuple[float, float]:
        centre, spread = map(float, self._scale(model)) if self._scale else (0.0, 1.0)
        return (centre, spread) if math.isfinite(centre) and 0 < spread < math.inf else (0.0, 1.0)

    def _values(self, model: nn.Module, batch: Batch) -> Tensor:
        predicted, targets = self._predict(model, batch)
        return torch.stack([x.reshape(len(targets)).double() for x in (predicted, targets)], 1)

    def _observe(self, model: nn.Module, values: np.ndarray) -> list[Observed]:
        centre, spread = self._centre_and_spread(model)
        (predicted, labels), nothing = (values.T - centre) / spread, np.zeros(len(values))
        errors = (values[:, 1] - values[:, 0]) / spread
        curve = [(predicted, (errors / (2 * _MOST_ERROR) + 0.5).clip(0, 1))] if self._scale else []
        return [(abs(errors), nothing), (labels, nothing), *curve]

    def _metrics(self, model: nn.Module, tallies: list[Tally]) -> Metrics:
        errors, labels = tallies[:2]
        squared, spread = errors.mean(errors.points**2), self._centre_and_spread(model)[1]
        centred = labels.points - labels.mean(labels.points)[0]
        variance = labels.mean(centred**2) - labels.mean(centred) ** 2
        return {
            "r2": Metric(1 - squared / variance.clip(0), most=1),
            "absolute_error": Metric(errors.mean(errors.points) * spread, 0),
            "root_mean_squared_error": Metric(squared.clip(0) ** 0.5 * spread, 0),
        }

    def _curves(self, model: nn.Module, tallies: list[Tally], noise: float) -> Curves:
        if not self._scale:
            return {}
        centre, spread = self._centre_and_spread(model)
        predicted, part = figures.group_means(tallies[2], tallies[2].points, 3 * noise)
        observed = predicted + (part - 0.5) * 2 * _MOST_ERROR
        return {"observed": (centre + spread * predicted, centre + spread * observed)}
