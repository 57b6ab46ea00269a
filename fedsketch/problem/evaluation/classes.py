"""Evaluates a classifier. Its outputs are logits, and its targets number the classes from 0."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # its parts load at their first use
import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.problem import outputs
from fedsketch.problem.evaluation import figures
from fedsketch.problem.evaluation.base import Curves, Evaluation, Figures
from fedsketch.problem.evaluation.histograms import Binned, Histogram, Logarithmic, Observed, Tally
from fedsketch.problem.evaluation.intervals import Metric, Metrics

Predict = Callable[[nn.Module, Batch], tuple[Any, Tensor]]  # the outputs and the targets

_MOST_RANKED = 10  # classes. With more, each has too few rows and too small a part of the sum for an AUROC
_WIDEST = 0.3  # interval of a macro average that is still reported


def _log_odds(step: float) -> np.ndarray:
    """Edges of bins. In log odds, a risk of 1% is resolved as well as one of 50%."""
    upper = np.concatenate([np.arange(0, 6, step), [6, 6.5, 7, 8, 9, 11]])
    return np.concatenate([-upper[:0:-1], upper])


def _with_ties(found: Figures, tied: float) -> Figures:
    """A bin hides the order of its rows. For smooth scores that costs about the cube of the tied share, over 2."""
    slack = tied**3 / 2
    ranked = {name: found[name] for name in ("auroc", "auprc") if name in found}
    return found | {name: (x, max(low - slack, 0), min(high + slack, 1)) for name, (x, low, high) in ranked.items()}


class TwoClasses(Evaluation):
    """The model gives two logits, or one for class 1. The risk is the probability of class 1."""

    def __init__(self, bound: float = 1, predict: Predict = outputs.predict) -> None:
        super().__init__([Binned(_log_odds(1 / 8), (1, 1))], 2, bound)
        self._predict = predict

    def _values(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, targets = self._predict(model, batch)
        targets, logits = targets.reshape(len(targets)).double(), logits.reshape(len(targets), -1).double()
        if logits.shape[1] > 2:
            raise ValueError(f"two classes need one logit or two, not {logits.shape[1]}")
        odds = logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits[:, 0]
        return torch.stack([odds, targets.masked_fill((targets < 0) | (targets > 1), torch.nan)], 1)

    def _observe(self, model: nn.Module, values: np.ndarray) -> list[Observed]:
        return [(values[:, 0], values[:, 1])]

    def _metrics(self, model: nn.Module, tallies: list[Tally]) -> Metrics:
        (tally,) = tallies
        odds, risks = tally.points, scipy.special.expit(tally.points)
        return {
            "auroc": Metric(figures.auroc(tally), 0, 1),
            "auprc": Metric(figures.auprc(tally), 0, 1),
            "accuracy": Metric(tally.mean(np.stack([odds <= 0, odds > 0])), 0, 1),
            "loss": Metric(tally.mean(np.logaddexp(0, np.stack([odds, -odds]))), 0),
            "mean_risk": Metric(tally.mean(risks), 0, 1),
            "true_rate": Metric(tally.mean(np.array([[0], [1]])), 0, 1),
            "calibration_error": Metric(figures.calibration_gaps(tally, risks), 0, 1),
        }

    def _curves(self, model: nn.Module, tallies: list[Tally], noise: float) -> Curves:
        (tally,) = tallies
        return {
            "roc": figures.roc_curve(tally),
            "calibration": figures.group_means(tally, scipy.special.expit(tally.points), noise),
        }

    def _amend(self, found: Figures, tallies: list[Tally]) -> Figures:
        return _with_ties(found, figures.tied_share(tallies[0]))


class ManyClasses(Evaluation):
    """Calibration is that of the top class. AUROC and AUPRC are means over the classes, each against the rest."""

    def __init__(self, classes: int, bound: float = 1, predict: Predict = outputs.predict) -> None:
        self._classes, self._predict = classes, predict
        self._ranked = classes if classes <= _MOST_RANKED else 0
        top, loss = (0.3**0.5, 0.15**0.5) if self._ranked else (0.7**0.5, 0.3**0.5)
        histograms: list[Histogram] = [Binned(_log_odds(1 / 4), (top, top)), Logarithmic(-4, 8, 1, loss, signed=False)]
        # A row is in one class and outside all others, so the squares of its weights add up to 1.
        histograms += [Binned(_log_odds(1 / 4), ((0.2 / (classes - 1)) ** 0.5, 0.35**0.5), reach=2)] * self._ranked
        super().__init__(histograms, 4 + self._ranked, bound)

    def _values(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, targets = self._predict(model, batch)
        targets = targets.reshape(len(targets), 1)
        logs = logits.reshape(len(targets), self._classes).double().log_softmax(1).clamp(min=-1e6)
        is_target = targets == torch.arange(self._classes, device=logs.device)
        loss = -(logs * is_target).sum(1, keepdim=True).masked_fill(~is_target.any(1, keepdim=True), torch.nan)
        top, chosen = logs.max(1, keepdim=True)
        chances = torch.cat([top, logs[:, : self._ranked]], 1)
        odds = chances - (1 - chances.exp()).clamp(min=1e-300).log()
        return torch.cat([targets.double(), (chosen == targets).double(), loss, odds], 1)

    def _observe(self, model: nn.Module, values: np.ndarray) -> list[Observed]:
        targets, right, loss, top, *odds = values.T
        return [(top, right), (loss, 0 * loss), *((each, targets == index) for index, each in enumerate(odds))]

    def _metrics(self, model: nn.Module, tallies: list[Tally]) -> Metrics:
        top, loss, *classes = tallies
        ranking = {"auroc": figures.auroc, "auprc": figures.auprc} if classes else {}
        macro = {name: np.mean([each(tally) for tally in classes], 0) for name, each in ranking.items()}
        return {
            "accuracy": Metric(top.mean(np.array([[0], [1]])), 0, 1),
            # The classes are drawn independently, though a row that is ranked badly for one is so for another too.
            **{name: Metric(x[0] + 2**0.5 * (x - x[0]), 0, 1) for name, x in macro.items()},
            "loss": Metric(loss.mean(loss.points), 0),
            "mean_confidence": Metric(top.mean(scipy.special.expit(top.points)), 0, 1),
            "calibration_error": Metric(figures.calibration_gaps(top, scipy.special.expit(top.points)), 0, 1),
        }

    def _curves(self, model: nn.Module, tallies: list[Tally], noise: float) -> Curves:
        return {"confidence": figures.group_means(tallies[0], scipy.special.expit(tallies[0].points), 2 * noise)}

    def _amend(self, found: Figures, tallies: list[Tally]) -> Figures:
        if self._ranked:
            found = _with_ties(found, float(np.mean([figures.tied_share(tally) for tally in tallies[2:]])))
        return {name: x for name, x in found.items() if name not in ("auroc", "auprc") or x[2] - x[1] <= _WIDEST}
