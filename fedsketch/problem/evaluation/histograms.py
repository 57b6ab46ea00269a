"""The two kinds of histogram in an evaluation's sum. Each counts rows by a value and by a label of 0 or 1.

A row's place is found by comparisons and by correctly rounded arithmetic, so it never depends on the other rows.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import scipy  # its parts load at their first use

Observed = tuple[np.ndarray, np.ndarray]  # each row's value and label; a label between 0 and 1 counts partly for both


@dataclass(frozen=True)
class Tally:
    """How many rows have each of the ascending `points` as their value. Noise can make a count negative."""

    points: np.ndarray
    counts: np.ndarray  # by draw, label and point
    rounded: bool = True  # whether rows that share a point may differ in their values

    @classmethod
    def exact(cls, values: np.ndarray, labels: np.ndarray) -> "Tally":
        points, place = np.unique(values, return_inverse=True)
        counts = np.stack([np.bincount(place, 1.0 - labels), np.bincount(place, 1.0 * labels)])
        return cls(points, counts[None], rounded=False)

    @property
    def rows(self) -> np.ndarray:
        return self.counts.sum((1, 2))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """For each draw, the rows' mean of `values`, which are by point, or by label and point."""
        return (self.counts * values).sum((1, 2)) / self.rows

    def plausible(self) -> "Tally":
        """The nearest counts that are not negative, with distance measured between running totals."""
        running = self.counts.cumsum(2)
        # One fit serves all draws and labels, once each is lifted above the one before.
        lifts = (np.ptp(running) + 1) * np.arange(running[..., 0].size).reshape(*running.shape[:2], 1)
        fitted = scipy.optimize.isotonic_regression((running + lifts).ravel()).x.reshape(running.shape) - lifts
        return Tally(self.points, np.diff(fitted.clip(0, running[..., -1:].clip(0)), prepend=0), self.rounded)


class Histogram(ABC):
    """A row with label `l` adds a vector of norm at most `weights[l]`. With one weight, labels are not counted."""

    points: np.ndarray
    weights: tuple[float, ...]

    @property
    def cells(self) -> int:
        return len(self.weights) * len(self.points)

    def count(self, values: np.ndarray, labels: np.ndarray) -> "scipy.sparse.csr_array":
        """A matrix with a row for each row, which holds its part of the counts."""
        places = self._places(values)
        parts = [1.0 - labels, 1.0 * labels] if len(self.weights) == 2 else [np.ones(len(values))]
        return scipy.sparse.hstack([places.multiply(part[:, None]) for part in parts], format="csr")

    @abstractmethod
    def _places(self, values: np.ndarray) -> "scipy.sparse.csr_array": ...

    @abstractmethod
    def encoder(self) -> "scipy.sparse.csr_array":
        """The matrix that takes counts to cells of the sum."""

    @abstractmethod
    def decode(self, cells: np.ndarray) -> np.ndarray:
        """Undoes the encoder, for cells by draw, label and point."""

    def occupied(self, counts: np.ndarray, deviation: float) -> np.ndarray:
        """Which points are worth reading, given noisy counts by label and point."""
        return np.ones(len(self.points), bool)


class Binned(Histogram):
    """Narrow bins over a known range, with noise that cancels between neighbours (a matrix mechanism).

    The vectors of two bins have the inner product exp(-distance / reach). The noise in a smooth function of the
    histogram, such as AUROC, then hardly grows with the number of bins. The outer bins are open.
    """

    def __init__(self, edges: np.ndarray, weights: tuple[float, float], reach: float = 1.0) -> None:
        self.points, self.weights, self._edges = (edges[1:] + edges[:-1]) / 2, weights, edges[1:-1]
        position = np.diff(edges).clip(max=reach / 4).cumsum()  # wide bins hold few rows, and need less contrast
        self._factor = np.linalg.cholesky(np.exp(-abs(position[:, None] - position) / reach))
        self._inverse = np.linalg.inv(self._factor)

    def _places(self, values: np.ndarray) -> "scipy.sparse.csr_array":
        return scipy.sparse.csr_array(scipy.sparse.identity(len(self.points)))[np.searchsorted(self._edges, values)]

    def encoder(self) -> "scipy.sparse.csr_array":
        return scipy.sparse.csr_array(scipy.sparse.block_diag([weight * self._factor for weight in self.weights]))

    def decode(self, cells: np.ndarray) -> np.ndarray:
        return cells @ self._inverse / np.array(self.weights)[:, None]


class Logarithmic(Histogram):
    """For values of unknown scale: 0, and `steps` points in each doubling from 2^least to 2^most, of either sign.

    A row is shared between the two points around it, so that the histogram has exactly the rows' mean.
    """

    def __init__(self, least: int, most: int, steps: int, weight: float, signed: bool = True) -> None:
        sizes = 2.0 ** (np.arange(least * steps, most * steps + 1) / steps)
        self.points = np.concatenate([-sizes[::-1] if signed else [], [0], sizes])
        self.weights, self._steps = (weight,), steps

    def _places(self, values: np.ndarray) -> "scipy.sparse.csr_array":
        points, values = self.points, values.clip(self.points[0], self.points[-1])
        upper = np.searchsorted(points, values).clip(1)
        part = (values - points[upper - 1]) / (points[upper] - points[upper - 1])
        places = np.tile(np.arange(len(values)), 2), np.concatenate([upper - 1, upper])
        return scipy.sparse.csr_array((np.concatenate([1 - part, part]), places), shape=(len(values), len(points)))

    def encoder(self) -> "scipy.sparse.csr_array":
        return scipy.sparse.csr_array(scipy.sparse.identity(self.cells)) * self.weights[0]

    def decode(self, cells: np.ndarray) -> np.ndarray:
        return cells / self.weights[0]

    def occupied(self, counts: np.ndarray, deviation: float) -> np.ndarray:
        """Noise at a point such as 2^40 would swamp any mean, so only points near a clear sign of rows are read."""
        counts, noise, window = counts[0], deviation / self.weights[0], self._steps | 1
        nearby = scipy.ndimage.convolve1d(counts, np.ones(window), mode="constant")
        clear = (counts > 5.5 * noise) | (nearby > 5.5 * noise * window**0.5)
        likely = scipy.ndimage.binary_propagation(clear, mask=clear | (nearby > 2 * noise * window**0.5))
        return scipy.ndimage.binary_dilation(likely, iterations=max(self._steps // 4, 1))
