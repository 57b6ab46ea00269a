"""Reads distributions from noisy histograms. All of this is post-processing."""

import math
from dataclasses import dataclass

import numpy as np


def denoised(counts: np.ndarray, deviation: float, threshold: float, prior: np.ndarray) -> np.ndarray:
    """Keeps the cells that stand `threshold` deviations above zero, and then ever longer runs of the others that do.

    A run's count is spread over its cells in proportion to `prior`, which is positive. All other cells are zero.
    """
    result, left, width = np.zeros(len(counts)), np.arange(len(counts)), 1
    while width < 2 * len(counts):
        for shift in (0, width // 2):
            run = (left + shift) // width
            sums, sizes, weights = np.bincount(run, counts[left]), np.bincount(run), np.bincount(run, prior[left])
            kept = (sums > threshold * deviation * np.sqrt(sizes))[run]
            result[left[kept]] = prior[left[kept]] * sums[run[kept]] / weights[run[kept]]
            left = left[~kept]
        width *= 2
    return result


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits in [low, high). A bin that holds one value most likely holds that one."""
    if low <= 0 < high:
        return 0.0
    digits = -math.ceil(math.log10(max(abs(low), abs(high))))
    while not low <= (value := round((low + high) / 2, digits)) < high:
        digits += 1
    return value


@dataclass(frozen=True)
class Distribution:
    """The units in each bin of one column's numbers. Bins are in order, and none is empty."""

    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    @property
    def values(self) -> np.ndarray:
        """The number that stands for each bin."""
        return np.array([roundest(*ends) for ends in zip(self.lows.tolist(), self.highs.tolist(), strict=True)])

    def quantiles(self, levels: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
        """By other `counts`, if they are given."""
        sums = np.cumsum(self.counts if counts is None else counts)
        bins = np.searchsorted(sums, levels * sums[-1]).clip(max=len(sums) - 1)
        return np.array([roundest(float(self.lows[at]), float(self.highs[at])) for at in bins])

    def knots(self, ramps: int) -> np.ndarray:
        """Quantiles that lie closer together in the tails. A frequent value, such as zero, takes only one of them."""
        counts = self.counts
        for _ in range(8):
            counts = np.minimum(counts, counts.sum() / min(ramps, len(counts)) * 1.5)
        levels = (1 - np.cos(np.linspace(0, np.pi, ramps + 1))) / 2
        return np.unique(self.quantiles(levels.clip(0.002, 0.998), counts).astype(np.float32))
