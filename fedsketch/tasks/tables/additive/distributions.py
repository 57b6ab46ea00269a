"""Reads distributions from noisy histograms. All of this is post-processing."""

import math
from dataclasses import dataclass

import numpy as np


def denoised(counts: np.ndarray, deviation: float, threshold: float, enough: float = math.inf) -> np.ndarray:
    """Keeps the runs of cells whose sum stands `threshold` deviations above zero, and makes all other cells zero.

    A cell that is clear by itself keeps its count. Of the runs the clearest goes first, and is given its mean.
    The search ends once `enough` is found, since any further run would be noise.
    """
    left = counts <= (threshold + 1.5) * deviation
    result = np.where(left, 0.0, counts)
    widths = np.unique(np.geomspace(1, len(counts), 2 * len(counts).bit_length()).round().astype(int))
    starts = np.arange(len(counts))[:, None]
    ends = np.minimum(starts + widths, len(counts))
    while result.sum() < enough:
        sums, sizes = (np.concatenate([[0], x.cumsum()]) for x in (counts * left, left))
        sums, sizes = sums[ends] - sums[starts], sizes[ends] - sizes[starts]
        scores = np.where(sizes > 0, sums, 0) / np.sqrt(sizes.clip(1))
        start, width = np.unravel_index(scores.argmax(), scores.shape)
        if not scores[start, width] > threshold * deviation:
            break
        run = slice(start, ends[start, width])
        result[run] += left[run] * sums[start, width] / sizes[start, width]
        left[run] = False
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
