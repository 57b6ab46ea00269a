"""Reads one column's two noisy histograms. All of this is post-processing."""

from dataclasses import dataclass

import numpy as np

from fedsketch.tasks.tables.additive import grid
from fedsketch.tasks.tables.additive.distributions import Distribution, denoised

_EDGES = grid.EDGES.numpy()
_SMALL_INTEGERS = np.isin(_EDGES[:-1], range(5))  # these cells are so often in use that they need less evidence
MOST_BUCKETS, _GUESSED_PARTS = 96, 16
# Of a column's numbers. It gets more the more of them share one cell, as dates do.
_USUAL_BINS, MOST_BINS = 512, 2048


def _support(coarse: np.ndarray, deviation: float) -> np.ndarray:
    """The first histogram's counts of numbers, where they stand out from the noise."""
    return denoised(coarse[: grid.INTERVALS], deviation, 4.0)


def _near(cells: np.ndarray) -> np.ndarray:
    """Within an octave of any of `cells`. A tail there may have been too thin to be seen."""
    return np.convolve(cells, np.ones(3), "same") > 0


def splits_of(coarse: np.ndarray, deviation: float) -> np.ndarray:
    """Into how many parts the second histogram splits each cell. It leaves out those with none."""
    numbers = _support(coarse, deviation)
    total = max(numbers.sum(), deviation)
    bins = (total / deviation) ** 2 / 24  # with more, the second histogram could not tell an even spread from noise
    bins = min(bins, max(MOST_BINS * numbers.max() / total, _USUAL_BINS))
    parts = 2 ** np.ceil(np.log2((bins * numbers / total).clip(1, MOST_BINS)))
    parts *= _near(numbers > 0) | _SMALL_INTEGERS
    parts[grid.ZERO] = 1
    texts = coarse[grid.INTERVALS : grid.MISSING]
    frequent = (texts > 2.7 * deviation) & (texts >= np.sort(texts)[-MOST_BUCKETS])
    return np.concatenate([parts, frequent * grid.SUB_BUCKETS, [1]]).astype(np.int16)


@dataclass(frozen=True)
class Histogram:
    """One column's noisy counts of units."""

    counts: np.ndarray
    deviation: float


def _confirmed(coarse: Histogram, sums: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The runs of cells that are beyond doubt, or that both histograms show. Noise seldom makes one up twice."""
    seen = (_support(coarse.counts, coarse.deviation) > 0) & (variances > 0)
    run = np.cumsum(np.diff(seen, prepend=False))
    first, second, size, variance = (np.bincount(run, x) for x in (coarse.counts[: len(run)], sums, seen, variances))
    return seen & ((first > 5.5 * coarse.deviation * np.sqrt(size)) | (second > 2.5 * np.sqrt(variance)))[run]


def _guess(cell: int, counts: np.ndarray, parts: int) -> np.ndarray:
    """Shares of a cell's equal parts, if they are too thin to be seen. A tail falls away from its fuller neighbour."""
    if cell in (0, grid.INTERVALS - 1):
        return np.ones(parts) / parts
    below, own, above = counts[cell - 1 : cell + 2].clip(0)
    widths = np.diff(_EDGES[cell - 1 : cell + 3])
    slope = (above / widths[2] - below / widths[0]) * widths[1] / own / 2 if max(below, above) > 2 * own else 0.0
    shares = np.exp(np.clip(slope, -20, 20) * np.linspace(0, 1, parts))
    return shares / shares.sum()


def _inside(cell: int, counts: np.ndarray, spread: float, parts: np.ndarray, deviation: float) -> np.ndarray:
    """Shares a cell's count, which has noise of `spread`, among equal parts."""
    count = counts[cell]
    if len(parts) == 1:
        return np.array([count]) if _SMALL_INTEGERS[cell] else count * _guess(cell, counts, _GUESSED_PARTS)
    threshold = max(np.sqrt(2 * np.log(len(parts))) + 0.5, 3.3)  # the more parts, the larger the largest noise
    found = denoised(parts, deviation, threshold, max(count - spread, spread))
    if not found.any() and _SMALL_INTEGERS[cell] and parts[0] > count - 2 * deviation:
        found[0] = count
    if not found.any():
        return count * _guess(cell, counts, _GUESSED_PARTS)
    rest, size = count - found.sum(), np.count_nonzero(found)
    above_even = (found.sum() - count * size / len(parts)) / (deviation * size**0.5)
    if above_even < threshold + 1 and not _SMALL_INTEGERS[cell]:  # noise may have heaped up an even spread
        return count * (found / found.sum() + _guess(cell, counts, len(parts))) / 2
    if rest < min(2 * (spread + deviation * size**0.5), count / 3):
        return found
    # A small rest is the tails of what was found. A large one may lie anywhere in the cell.
    first, last = np.flatnonzero(found)[[0, -1]]
    reach = int((last - first) / 2 + 2 * len(parts) * (rest / count) ** 2)
    around = found[max(first - reach, 0) : last + reach + 1]
    around += rest / len(around)
    return found


def _numbers(coarse: Histogram, fine: Histogram, splits: np.ndarray) -> Distribution:
    parts = np.split(fine.counts, splits.cumsum())[: grid.INTERVALS]
    sums, variances = np.array([part.sum() for part in parts]), splits[: grid.INTERVALS] * fine.deviation**2
    trust = variances / (variances + coarse.deviation**2)  # in the first histogram
    counts, spreads = trust * coarse.counts[: grid.INTERVALS] + (1 - trust) * sums, coarse.deviation * np.sqrt(trust)
    sure = _confirmed(coarse, sums, variances)
    likely = _near(sure) | _SMALL_INTEGERS & sure.any()
    thresholds = np.select([sure, likely, _SMALL_INTEGERS], [0, 2, 3.5], np.inf)
    bins = [np.zeros((3, 0))]
    for cell in np.flatnonzero(variances).tolist():
        if counts[cell] > thresholds[cell] * spreads[cell]:
            inside = _inside(cell, counts, spreads[cell], parts[cell], fine.deviation)
            edges = np.linspace(_EDGES[cell], _EDGES[cell + 1], len(inside) + 1)
            bins.append(np.stack([edges[:-1], edges[1:], inside])[:, inside > 0])
    return Distribution(*np.concatenate(bins, 1))


def _categories(coarse: Histogram, fine: Histogram, splits: np.ndarray) -> dict[int, float]:
    """A category that fills its bucket has been counted twice, and so needs less evidence from the second count."""
    cell = np.repeat(np.arange(grid.CELLS), splits)
    codes = (cell - grid.INTERVALS) * grid.SUB_BUCKETS + np.arange(len(cell)) - (splits.cumsum() - splits)[cell]
    bucket, is_text = coarse.counts[cell], (cell >= grid.INTERVALS) & (cell < grid.MISSING)
    alone = np.abs(fine.counts - bucket) < 2 * np.hypot(coarse.deviation, fine.deviation)
    counts = np.where(alone, (fine.counts + bucket) / 2, fine.counts)
    twice = alone & (fine.counts > 3.2 * fine.deviation) & (counts > 1.9 * (coarse.deviation + fine.deviation))
    kept = is_text & (twice | (fine.counts > 4.5 * fine.deviation))
    return dict(zip(codes[kept].tolist(), counts[kept].tolist(), strict=True))


@dataclass(frozen=True)
class Column:
    """What is known of one column. Counts are of units, and have noise of about `deviation`."""

    numbers: Distribution
    categories: dict[int, float]  # by code
    missing: float
    deviation: float

    @classmethod
    def read(cls, coarse: Histogram, fine: Histogram, splits: np.ndarray) -> "Column":
        """`coarse` has a count for each cell of the grid, and `fine` one for each of their parts."""
        missing = float(coarse.counts[grid.MISSING] + fine.counts[-1]) / 2
        missing *= missing > np.hypot(coarse.deviation, fine.deviation) * 1.25
        return cls(_numbers(coarse, fine, splits), _categories(coarse, fine, splits), missing, fine.deviation)

    def kind_shares(self, units: float) -> np.ndarray:
        """Of numbers, texts and missing values. What no cell accounts for is rare texts, or else thin tails."""
        numbers, texts = self.numbers.total, sum(self.categories.values())
        rest = units - numbers - texts - self.missing
        if rest > 2.5 * self.deviation:
            numbers, texts = (numbers + rest, texts) if numbers > rest and not texts else (numbers, texts + rest)
        counts = np.array([numbers, texts, self.missing])
        return counts / max(counts.sum(), 1e-9)
