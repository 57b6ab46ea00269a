"""Ranking and calibration, from a tally of rows by their score and by whether the event happened."""

import numpy as np

from fedsketch.problem.evaluation.histograms import Tally

_GROUPS = 6  # behind the calibration error
_CURVE_POINTS = 200


def auroc(tally: Tally) -> np.ndarray:
    """Tied pairs count half. The two labels' noises are independent, so they add almost no bias."""
    negative, positive = tally.counts[:, 0], tally.counts[:, 1]
    return (positive * (negative.cumsum(1) - negative / 2)).sum(1) / (positive.sum(1) * negative.sum(1))


def auprc(tally: Tally) -> np.ndarray:
    """Average precision. The rows of a bin get the precision at its middle, and true ties that at their end."""
    counts = tally.plausible().counts[..., ::-1]
    above = counts.cumsum(2) - counts / 2 * tally.rounded
    return (counts[:, 1] * above[:, 1] / above.sum(1).clip(1e-9)).sum(1) / counts[:, 1].sum(1)


def tied_share(tally: Tally) -> float:
    """Of the pairs of one row with each label, the share that have the same point."""
    negative, positive = tally.counts[0]
    return float(negative @ positive / (negative.sum() * positive.sum()))


def roc_curve(tally: Tally) -> tuple[np.ndarray, np.ndarray]:
    """The false and the true positive rate."""
    above = np.pad(tally.counts[0, :, ::-1].cumsum(1), ((0, 0), (1, 0)))
    rates = above / above[:, -1:]
    kept = np.unique([0, *np.searchsorted(rates.mean(0), np.linspace(0, 1, _CURVE_POINTS))])
    return rates[0, kept.clip(max=len(tally.points))], rates[1, kept.clip(max=len(tally.points))]


def _memberships(tally: Tally, groups: int) -> np.ndarray:
    """By point and group. Groups go by rank in the first draw, and overlap, since a sharp edge would add noise."""
    rows = Tally(tally.points, tally.counts[:1]).plausible().counts[0].sum(0)
    rank = (rows.cumsum() - rows / 2) / rows.sum()
    position = (rank * groups - 0.5).clip(0, groups - 1)
    return (1 - abs(position[:, None] - np.arange(groups))).clip(0)


def calibration_gaps(tally: Tally, risks: np.ndarray) -> np.ndarray:
    """By draw and group, the events less those predicted, over all rows. Their sizes sum to the calibration error."""
    surplus = tally.counts[:, 1] - tally.counts.sum(1) * risks
    return surplus @ _memberships(tally, _GROUPS) / tally.rows[:, None]


def group_means(tally: Tally, values: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean of `values` and of the label, in as many groups as the rarer label's rows can fill."""
    groups = int(np.clip(tally.counts[0].sum(1).min() / (10 + 20 * noise), 3, 10))
    members, rows = _memberships(tally, groups), tally.counts[0].sum(0)
    members = members[:, rows @ members > 0]
    return (rows * values) @ members / (rows @ members), tally.counts[0, 1] @ members / (rows @ members)
