"""The first two stages: a coarse histogram of every column, and a finer one of the cells that turn out to be in use."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.problem.statistic import Statistic, Tensors
from fedsketch.tasks.tables.additive import grid
from fedsketch.tasks.tables.additive.distributions import denoised
from fedsketch.tasks.tables.additive.model import Additive, pieces
from fedsketch.tasks.tables.additive.slots import Column, dealt

_MOST_SPLITS, _MOST_TEXTS = 1024, 96
_COUNT, _ROWS, _LABEL = 0.05, 0.05, 0.1  # parts of a unit's squared norm; the columns share the rest
_LEAST_DEVIATION = 0.2  # without noise, a cell still needs about one unit to count


def rows_of_unit(units: Tensor) -> Tensor:
    """For each row, how many rows its unit has."""
    return torch.bincount(units)[units].double()


def _weights(model: Additive) -> Tensor:
    """Of each row of a histogram. Their squares add up to 1 - _COUNT."""
    each = (1 - _COUNT - _ROWS - _LABEL) / model.columns
    return torch.tensor([*[each] * model.columns, _ROWS, _LABEL], dtype=torch.float64).sqrt()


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
        counts.index_add_(0, target.clamp(0, model.classes - 1), _LABEL**0.5 / rows_of_unit(units))
    return counts


def _tally(model: Additive, batch: Batch, units: Tensor) -> Tensor:
    """Both histograms end with the number of units, and with the count of each class."""
    count = (_COUNT**0.5 / rows_of_unit(units)).sum()
    return torch.cat([count[None], _class_counts(model, batch[2], units)])


def _read_tally(model: Additive, total: Tensor, deviation: float) -> tuple[Tensor, Tensor]:
    """The number of units and the classes' shares. No class is taken to be rarer than the noise can show."""
    tally = total[len(total) - 1 - model.classes :]
    counts = (tally[1:] / _LABEL**0.5).clamp(min=max(deviation / _LABEL**0.5, 0.5))
    return (tally[0] / _COUNT**0.5).clamp(min=1), counts / counts.sum()


def _splits(counts: np.ndarray, deviation: float) -> tuple[np.ndarray, np.ndarray]:
    """One column's denoised counts, and the number of parts into which each cell is to be split."""
    numbers = denoised(counts[: grid.INTERVALS], deviation, 3.7, np.ones(grid.INTERVALS))
    total = max(numbers.sum(), deviation)
    bins = np.clip((total / deviation) ** 2 / 16, 16, _MOST_SPLITS / 2)  # as many as the noise allows
    near = np.convolve(numbers > 0, np.ones(9), "same") > 0  # tails that were too thin to be seen
    parts = np.where(numbers > 0, 2 ** np.ceil(np.log2((bins * numbers / total).clip(1))), near)
    parts[grid.ZERO] = 1
    texts = counts[grid.INTERVALS : grid.MISSING]
    frequent = (texts > 3 * deviation) & (texts >= np.sort(texts)[-_MOST_TEXTS])
    kept = np.concatenate([numbers, texts * frequent, counts[grid.MISSING :]])
    return kept, np.concatenate([parts, frequent * grid.SUB_BUCKETS, [1]])


class Survey(Statistic):
    """Counts the units and the classes, and every column's values on the public grid."""

    name, share = "columns", 0.08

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
        deviations = np.maximum(deviation / weights, _LEAST_DEVIATION)
        counts, splits = (np.concatenate(x) for x in zip(*map(_splits, histograms, deviations), strict=True))
        units, shares = _read_tally(model, total, deviation)
        used = splits.nonzero()[0]
        return {
            "units": units,
            "class_shares": shares.float(),
            "used": torch.tensor(used, dtype=torch.int32),
            "counts": torch.tensor(counts[used], dtype=torch.float32),
            "splits": torch.tensor(splits[used], dtype=torch.int16),
        }

    def apply(self, model: nn.Module, result: Tensors) -> None:
        assert isinstance(model, Additive)
        model.store({name: result[name] for name in ("units", "class_shares")})
        for buffer, values in ((model.counts, result["counts"]), (model.splits, result["splits"])):
            buffer.zero_().view(-1)[result["used"].to(buffer.device).long()] = values.to(buffer)


class Refinement(Statistic):
    """Counts again, in parts of the cells that are in use, and deals the model's slots out to the columns."""

    name, share = "quantiles", 0.07

    def cells(self, model: nn.Module) -> int:
        assert isinstance(model, Additive)
        return int(self._parts(model).sum()) + 1 + model.classes

    def most_cells(self, model: nn.Module) -> int:
        assert isinstance(model, Additive)
        each = _MOST_SPLITS + grid.INTERVALS + _MOST_TEXTS * grid.SUB_BUCKETS + 1
        return len(model.splits) * each + 1 + model.classes

    def _parts(self, model: Additive) -> Tensor:
        return model.splits.flatten().long().clamp(0, _MOST_SPLITS)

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
        fine = np.split(total.numpy(), splits.sum(1).cumsum())[:-1]
        columns = [
            Column.read(coarse, parts, counts / weight, max(deviation / weight, _LEAST_DEVIATION))
            for coarse, parts, counts, weight in zip(
                model.counts.double().cpu().numpy(), splits, fine, _weights(model).tolist(), strict=True
            )
        ]
        units, shares = _read_tally(model, total, deviation)
        means = {"class_shares": (shares.float() + model.class_shares.cpu()) / 2}
        return dealt(columns, model.slots, (float(units) + float(model.units)) / 2) | means

    def apply(self, model: nn.Module, result: Tensors) -> None:
        assert isinstance(model, Additive)
        model.store(result)
