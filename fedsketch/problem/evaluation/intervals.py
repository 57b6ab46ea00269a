"""95% intervals by a parametric bootstrap, which draws both the held-out units and the noise again."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedsketch.problem.evaluation.histograms import Tally


class Metric(NamedTuple):
    """A metric's value in each draw, and the range in which it must lie.

    With a second axis, it is the sum of those terms' sizes. Noise inflates such a sum, but by no more than the sum of
    the terms' errors, so its interval is built on that.
    """

    draws: np.ndarray
    least: float = -math.inf
    most: float = math.inf


Metrics = dict[str, Metric]


def value_of(metric: Metric) -> float:
    value = metric.draws[0] if metric.draws.ndim == 1 else abs(metric.draws[0]).sum()
    return float(np.clip(value, metric.least, metric.most))


def estimates(
    metrics: Callable[[list[Tally]], Metrics],
    tallies: list[Tally],
    noises: list[np.ndarray],
    effects: np.ndarray,
    random: np.random.Generator,
) -> dict[str, tuple[float, ...]]:
    """Each metric's value and the ends of its interval.

    `noises` are draws of each tally's noise. `effects` are the design effects of the first tally's labels, and the
    other tallies get the larger one.
    """
    drawn = []
    for index, (tally, noise) in enumerate(zip(tallies, noises, strict=True)):
        counts = tally.plausible().counts
        effect = effects[: counts.shape[1], None] if index == 0 else effects.max()
        # The gamma distribution has a Poisson count's mean and variance, and takes fractions.
        resampled = random.gamma(counts.clip(0) / effect, effect, noise.shape)
        drawn.append(Tally(tally.points, np.concatenate([counts, resampled + noise])))
    figures, replicas = {}, metrics(drawn)
    for name, metric in metrics(tallies).items():
        draws = replicas[name].draws
        errors = abs(draws[1:] - draws[0]).reshape(len(draws) - 1, -1).sum(1)
        margin = float(np.quantile(np.where(np.isnan(errors), np.inf, errors), 0.95, method="higher"))
        value = value_of(metric)
        figures[name] = value, max(value - margin, metric.least), min(value + margin, metric.most)
    return dict(figures)
