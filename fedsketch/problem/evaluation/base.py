"""What every evaluation does: it counts rows in histograms, and reads metrics and intervals off the noisy counts."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # its parts load at their first use
import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, size_of
from fedsketch.errors import FedsketchError
from fedsketch.problem.evaluation.bounding import UnitBound
from fedsketch.problem.evaluation.histograms import Histogram, Observed, Tally
from fedsketch.problem.evaluation.intervals import Metrics, estimates, value_of
from fedsketch.problem.evaluation.outputs import RowValues
from fedsketch.problem.scorer import MOST_ROWS, rows_for
from fedsketch.problem.statistic import Statistic, Tensors

Curves = dict[str, tuple[np.ndarray, np.ndarray]]  # the x and the y of each
Figures = dict[str, tuple[float, ...]]  # a metric's value, and then the ends of its interval if it has one

_DRAWS = 400  # of the bootstrap
_CLEAR = 4  # deviations by which the count of rows must exceed 0, for anything to be reported


class Evaluation(Statistic):
    """`bound` is the norm, in rows, up to which a unit counts in full. It is 1 where each row is a unit."""

    name = "evaluation"

    def __init__(self, histograms: Sequence[Histogram], columns: int, bound: float) -> None:
        if not 1 <= bound < math.inf:
            raise FedsketchError(f"an evaluation's bound on a unit must be at least 1 row, not {bound}")
        self._histograms, self._units = histograms, UnitBound(bound)
        self.row_values = RowValues(self._values, columns)

    @abstractmethod
    def _values(self, model: nn.Module, batch: Batch) -> Tensor:
        """A few numbers for each row. All arithmetic whose rounding could depend on a row's place belongs here."""

    @abstractmethod
    def _observe(self, model: nn.Module, values: np.ndarray) -> list[Observed]:
        """What each histogram counts. Each row has a value, which may be infinite but is not NaN."""

    @abstractmethod
    def _metrics(self, model: nn.Module, tallies: list[Tally]) -> Metrics: ...

    def _curves(self, model: nn.Module, tallies: list[Tally], noise: float) -> Curves:
        """From counts that are not negative. `noise` is the deviation of a cell, in rows."""
        return {}

    def _amend(self, figures: Figures, tallies: list[Tally]) -> Figures:
        """A last word on the private figures."""
        return figures

    def cells(self, model: nn.Module) -> int:
        return sum(each.cells for each in self._histograms) + self._units.extra_cells

    def _usable(self, model: nn.Module, values: np.ndarray) -> tuple[np.ndarray, list[Observed]]:
        """Which rows have finite values, and what they count for."""
        usable = np.isfinite(values).all(1)
        with np.errstate(all="ignore"):
            return usable, self._observe(model, values[usable])

    def bounded_sum(self, model: nn.Module, batch: Batch, units: Tensor) -> Tensor:
        usable, observed = self._usable(model, self.row_values(model, batch))
        if not usable.any():
            return torch.zeros(self.cells(model), dtype=torch.float64)
        counts = scipy.sparse.hstack([each.count(*seen) for each, seen in zip(self._histograms, observed, strict=True)])
        encoder = scipy.sparse.csr_array(scipy.sparse.block_diag([each.encoder() for each in self._histograms]))
        total = self._units.sum(scipy.sparse.csr_array(counts), encoder, observed[0][1], units.cpu().numpy()[usable])
        return torch.from_numpy(total)

    def finish(self, model: nn.Module, total: Tensor, deviation: float) -> Tensors:
        *blocks, extra = np.split(total.cpu().double().numpy(), np.cumsum([each.cells for each in self._histograms]))
        random, noise = np.random.default_rng(0), deviation / self._units.row_weight
        tallies, noises = [], []
        for histogram, block in zip(self._histograms, blocks, strict=True):
            cells = block.reshape(1, len(histogram.weights), -1) / self._units.row_weight
            counts = histogram.decode(cells)
            read = histogram.occupied(counts[0], noise)
            tallies.append(Tally(histogram.points[read], counts[..., read]))
            noises.append(histogram.decode(random.normal(0, noise, (_DRAWS, *cells.shape[1:])))[..., read])
        units, effects = self._units.clustering(extra, tallies[0].counts[0].sum(1))
        if tallies[0].rows[0] <= max(_CLEAR * noises[0].sum((1, 2)).std(), 0.5) or not all(
            len(tally.points) for tally in tallies
        ):
            return _packed({}, {}, units)
        with np.errstate(all="ignore"):
            figures = estimates(lambda drawn: self._metrics(model, drawn), tallies, noises, effects, random)
            plausible = [tally.plausible() for tally in tallies]
            return _packed(self._amend(figures, plausible), self._curves(model, plausible, noise), units)

    def exact(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        """The same metrics and curves with no noise, bins or bound, as `as_data` gives them. Each row is a unit.

        This is for a site's own eyes. It is not private.
        """
        return self._exactly(model, self.row_values(model, batch))

    def on_public(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        """`exact` for a public test set, whose rows need not be kept from each other."""
        passes = (rows_for(model, batch, start, MOST_ROWS) for start in range(0, size_of(batch), MOST_ROWS))
        return self._exactly(model, torch.cat([self._values(model, rows) for rows in passes]).cpu().numpy())

    def _exactly(self, model: nn.Module, values: np.ndarray) -> dict[str, Any]:
        usable, observed = self._usable(model, values)
        if not usable.any():
            return as_data(_packed({}, {}, 0))
        tallies = [Tally.exact(*seen) for seen in observed]
        with np.errstate(all="ignore"):
            figures = {name: (value_of(metric),) for name, metric in self._metrics(model, tallies).items()}
            return as_data(_packed(dict(figures), self._curves(model, tallies, 0), int(usable.sum())))


def _packed(figures: Figures, curves: Curves, units: float) -> Tensors:
    """Leaves out whatever is undefined, as AUROC is on one class."""
    named = {f"metrics/{name}": each for name, each in figures.items()}
    arrays = {**named, **{f"curves/{name}": each for name, each in curves.items()}, "units": [max(units, 0)]}
    tensors = {name: torch.from_numpy(np.array(each, dtype=np.float64)) for name, each in arrays.items()}
    return {name: x for name, x in tensors.items() if x.numel() and x.isfinite().all()}


def as_data(result: Tensors) -> dict[str, Any]:
    """The result of `finish` as plain data: `metrics`, `intervals`, `curves` and the noisy count of `units`."""

    def under(folder: str) -> dict[str, list[Any]]:
        return {name.removeprefix(folder): x.tolist() for name, x in result.items() if name.startswith(folder)}

    figures = under("metrics/")
    return {
        "metrics": {name: each[0] for name, each in figures.items()},
        "intervals": {name: each[1:] for name, each in figures.items() if each[1:]},
        "curves": {name: {"x": x, "y": y} for name, (x, y) in under("curves/").items()},
        "units": round(float(result["units"])) if "units" in result else 0,
    }
