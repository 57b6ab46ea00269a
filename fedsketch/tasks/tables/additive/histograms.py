"""The first two stages: a coarse histogram of every column, and a finer one of the cells that turn out to be in use."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.problem.statistic import Statistic, Tensors
from fedsketch.tasks.tables.additive import grid
from fedsketch.tasks.tables.additive.columns import MOST_BINS, MOST_BUCKETS, Column, Histogram, splits_of
from fedsketch.tasks.tables.additive.model import Additive, pieces
from fedsketch.tasks.tables.additive.slots import dealt

# Parts of a unit's squared norm, of which the columns share the rest. A label that is a number needs the most.
_COUNT, _ROWS, _CLASS, _NUMBER = 0.04, 0.03, 0.04, 0.25
_LEAST_DEVIATION = 0.2  # without noise, a cell still needs about one unit to count


def rows_of_unit(units: Tensor) -> Tensor:
    """For each row, how many rows its unit has."""
    return torch.bincount(units)[units].double()


def _weights(model: Additive) -> Tensor:
    """Of each row of a histogram. Their squares add up to 1 - _COUNT."""
    label = _CLASS if model.classes else _NUMBER
    each = (1 - _COUNT - _ROWS - label) / model.columns
    return torch.tensor([*[each] * model.columns, _ROWS, label], dtype=torch.float64).sqrt()


def _located(model: Additive, batch: Batch, units: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For runs of rows: every value's cell in the flat grid, its position there, and what it adds."""
    numbers, hashes, target = batch
    rows, weights = rows_of_unit(units), _weights(model).to(units.device)
    starts = torch.arange(len(weights), device=units.device) * grid.CELLS
    for run in pieces(len(units), len(weights)):
        label = target[run].to(numbers.dtype)
        extra = torch.stack([rows[run].to(numbers.dtype), label * torch.nan if model.classes else label], 1)
        codes = grid.codes_of(numbers[run], hashes[run], model.categorical)
        codes = torch.cat([codes, torch.where(extra.isfinite(), grid.IS_NUMBER, grid.IS_MISSING)], 1)
        cells, positions = grid.locate(torch.cat([numbers[run], extra], 1), codes)
        amounts = weights / rows[run, None]
        if model.classes:
            amounts[:, -1] = 0  # the label's part goes to the counts of the classes
        yield (cells + starts).flatten(), positions.flatten(), amounts.flatten()


def _class_counts(model: Additive, target: Tensor, units: Tensor) -> Tensor:
    counts = torch.zeros(model.classes, dtype=torch.float64, device=units.device)
    if model.classes:
        counts.index_add_(0, target.clamp(0, model.classes - 1), _CLASS**0.5 / rows_of_unit(units))
    return counts


def _tally(model: Additive, batch: Batch, units: Tensor) -> Tensor:
    """Both histograms end with the number of units, and with the count of each class."""
    count = (_COUNT**0.5 / rows_of_unit(units)).sum()
    return torch.cat([count[None], _class_counts(model, batch[2], units)])


def _read_tally(model: Additive, total: Tensor, deviation: float) -> tuple[Tensor, Tensor]:
    """The number of units and the classes' shares. No class is taken to be rarer than the noise can show."""
    tally = total[len(total) - 1 - model.classes :]
    counts = (tally[1:] / _CLASS**0.5).clamp(min=max(deviation / _CLASS**0.5, 0.5))
    return (tally[0] / _COUNT**0.5).clamp(min=1), counts / counts.sum()


def _deviations(model: Additive, deviation: float) -> list[float]:
    """Of each histogram's counts of units."""
    return (deviation / _weights(model)).clamp(min=_LEAST_DEVIATION).tolist()


class Survey(Statistic):
    """Counts the units and the classes, and every column's values on the public grid."""

    name, share = "columns", 0.14

    def cells(self, model: nn.Module) -> int:
        assert isinstance(model, Additive)
        return model.counts.numel() + 1 + model.classes

    def bounded_sum(self, model: nn.Module, batch: Batch, units: Tensor) -> Tensor:
        assert isinstance(model, Additive)
        total = torch.zeros(model.counts.numel(), dtype=torch.float64, device=units.device)
        for cells, _, amounts in _located(model, batch, units):
            total.index_add_(0, cells, amounts)
        return torch.cat([total, _tally(model, batch, units)])

    def finish(self, model: nn.Module, total: Tensor, deviation: float) -> Tensors:
        assert isinstance(model, Additive)
        total, weights = total.double().cpu(), _weights(model).numpy()
        histograms = total[: model.counts.numel()].view(model.counts.shape).numpy() / weights[:, None]
        counts, splits = (
            histograms.flatten(),
            np.concatenate([*map(splits_of, histograms, _deviations(model, deviation))]),
        )
        units, shares = _read_tally(model, total, deviation)
        used = splits.nonzero()[0]
        return {
            "units": units,
            "deviation": torch.tensor(float(deviation)),
            "class_shares": shares.float(),
            "used": torch.tensor(used, dtype=torch.int32),
            "counts": torch.tensor(counts[used], dtype=torch.float32),
            "splits": torch.tensor(splits[used], dtype=torch.int16),
        }

    def apply(self, model: nn.Module, result: Tensors) -> None:
        assert isinstance(model, Additive)
        model.store({name: result[name] for name in ("units", "deviation", "class_shares")})
        for buffer, values in ((model.counts, result["counts"]), (model.splits, result["splits"])):
            buffer.zero_().view(-1)[result["used"].to(buffer.device).long()] = values.to(buffer)


class Refinement(Statistic):
    """Counts again, in parts of the cells that are in use, and deals the model's slots out to the columns."""

    name, share = "quantiles", 0.08

    def cells(self, model: nn.Module) -> int:
        assert isinstance(model, Additive)
        return int(self._parts(model).sum()) + 1 + model.classes

    def most_cells(self, model: nn.Module) -> int:
        assert isinstance(model, Additive)
        each = 2 * MOST_BINS + grid.INTERVALS + MOST_BUCKETS * grid.SUB_BUCKETS + 1
        return len(model.splits) * each + 1 + model.classes

    def _parts(self, model: Additive) -> Tensor:
        return model.splits.flatten().long().clamp(0, MOST_BINS)

    def bounded_sum(self, model: nn.Module, batch: Batch, units: Tensor) -> Tensor:
        assert isinstance(model, Additive)
        splits = self._parts(model)
        starts = splits.cumsum(0) - splits
        total = torch.zeros(int(splits.sum()) + 1, dtype=torch.float64, device=units.device)
        for cells, positions, amounts in _located(model, batch, units):
            parts = splits[cells]
            part = torch.minimum((positions * parts).long(), parts - 1)
            total.index_add_(0, torch.where(parts > 0, starts[cells] + part, len(total) - 1), amounts)
        return torch.cat([total[:-1], _tally(model, batch, units)])  # without the values in cells that are not split

    def finish(self, model: nn.Module, total: Tensor, deviation: float) -> Tensors:
        assert isinstance(model, Additive)
        total, splits = total.double().cpu(), self._parts(model).view(model.splits.shape).cpu().numpy()
        counts = map(np.divide, np.split(total.numpy(), splits.sum(1).cumsum()), _weights(model).tolist())
        coarse = map(Histogram, model.counts.double().cpu().numpy(), _deviations(model, float(model.deviation)))
        columns = list(map(Column.read, coarse, map(Histogram, counts, _deviations(model, deviation)), splits))
        units, shares = _read_tally(model, total, deviation)
        means = {"class_shares": (shares.float() + model.class_shares.cpu()) / 2}
        return dealt(columns, model.slots, (float(units) + float(model.units)) / 2) | means

    def apply(self, model: nn.Module, result: Tensors) -> None:
        assert isinstance(model, Additive)
        model.store(result)
