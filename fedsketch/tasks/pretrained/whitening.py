"""The stages before a head is trained: the features' mean and second moment. They also set the size of its steps.

Each unit adds the mean over its rows of a vector of norm at most 1, made of a row's direction and the logarithm of its
length. So no bound on the features has to be guessed.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, tensors_of
from fedsketch.problem.statistic import Statistic, Tensors
from fedsketch.tasks.pretrained.head import Head

# The training that the stages scale the head for. Every round takes all units.
TRAINING = {"rounds": 10, "clip_norm": 1.0, "lr": 1.0, "lr_schedule": "constant", "momentum": 0.5, "compression": 1.0}

_FEW_CLASSES, _MORE_ROUNDS = 10, 20  # with more classes the loss is far from quadratic, and shorter steps do better
_OCTAVES = 3  # a length counts as at most this far from the head's radius
_COUNT, _LENGTH = 0.1, 0.1  # their shares of a mean's squared norm
_CENTRED_LENGTH = 0.03  # the same, for the second moment
_ROWS_AT_ONCE = 4096
_LEVEL = 1.3  # to which strong directions are whitened, over the largest eigenvalue of the noise
_ERROR = 1.25  # the norm of a two-class row's error that is not clipped
_NOISY_GAIN, _STABLE_GAIN = 2.3, 1.5  # the gain is the lesser of two, which these scale


def _polar(head: Head, batch: Batch, units: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For some rows at a time: their directions from the centre, their log lengths from -1 to 1, and their weights."""
    weights = 1 / torch.bincount(units)[units].double()
    for rows, weight in zip(tensors_of(batch)[0].split(_ROWS_AT_ONCE), weights.split(_ROWS_AT_ONCE), strict=True):
        x = (rows.double() - head.centre).nan_to_num(0.0, 0.0, 0.0)
        lengths = x.norm(dim=1)
        logs = ((lengths / head.radius).log2() / _OCTAVES).nan_to_num(0.0).clamp(-1, 1)
        yield x / lengths.clamp(min=1e-30)[:, None], logs, weight


def _radius(head: Head, mean_log: float) -> float:
    return float(head.radius) * 2 ** (_OCTAVES * min(max(mean_log, -1), 1))


class _OfHead(Statistic):
    def apply(self, model: nn.Module, result: Tensors) -> None:
        for name, value in result.items():
            model.get_buffer(name).copy_(value)


class Mean(_OfHead):
    """The number of units, the usual length of the features, and their mean direction."""

    name, share = "mean", 0.03

    def cells(self, model: nn.Module) -> int:
        assert isinstance(model, Head)
        return 2 + len(model.centre)

    def bounded_sum(self, model: nn.Module, batch: Batch, units: Tensor) -> Tensor:
        assert isinstance(model, Head)
        total = torch.zeros(self.cells(model), dtype=torch.float64, device=units.device)
        for directions, logs, weights in _polar(model, batch, units):
            total[0] += weights.sum() * _COUNT**0.5
            total[1] += weights @ logs * _LENGTH**0.5
            total[2:] += weights @ directions * (1 - _COUNT - _LENGTH) ** 0.5
        return total

    def finish(self, model: nn.Module, total: Tensor, deviation: float) -> Tensors:
        assert isinstance(model, Head)
        total, width = total.double().cpu(), len(model.centre)
        units = max(float(total[0]), deviation, _COUNT**0.5) / _COUNT**0.5
        radius = _radius(model, float(total[1]) / _LENGTH**0.5 / units)
        # The James-Stein estimate, which is zero if the sum is no longer than its noise.
        kept = (1 - width * deviation**2 / total[2:].square().sum().clamp(min=1e-30)).clamp(min=0)
        mean = total[2:] * kept / (1 - _COUNT - _LENGTH) ** 0.5 / units
        centre = mean / mean.norm().clamp(min=1) * radius
        return {"units": torch.tensor(units), "radius": torch.tensor(radius), "centre": centre.float()}


def _triangle(size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The upper triangle's rows and columns, and factors that give a direction's square its share of the norm."""
    rows, columns = torch.triu_indices(size, size, device=device)
    return rows, columns, ((1 + (rows != columns).double()) * (1 - _CENTRED_LENGTH)).sqrt()


class SecondMoment(_OfHead):
    """The usual length of the centred features, and the sum of their directions' outer products."""

    name, share = "second moment", 0.08

    def __init__(self, rounds: int) -> None:
        self._rounds = rounds

    def cells(self, model: nn.Module) -> int:
        assert isinstance(model, Head)
        return 1 + math.comb(len(model.centre) + 1, 2)

    def bounded_sum(self, model: nn.Module, batch: Batch, units: Tensor) -> Tensor:
        assert isinstance(model, Head)
        width = len(model.centre)
        moment = torch.zeros(width, width, dtype=torch.float64, device=units.device)
        length = moment.new_zeros(1)
        for directions, logs, weights in _polar(model, batch, units):
            moment.addmm_(directions.T * weights, directions)
            length += weights @ logs * _CENTRED_LENGTH**0.5
        rows, columns, factors = _triangle(width, units.device)
        return torch.cat([length, moment[rows, columns] * factors])

    def finish(self, model: nn.Module, total: Tensor, deviation: float) -> Tensors:
        assert isinstance(model, Head)
        total, units, (rank, width) = total.double().cpu(), float(model.units), model.directions.shape
        rows, columns, factors = _triangle(width, total.device)
        moment = torch.zeros(width, width, dtype=torch.float64)
        moment[rows, columns] = moment[columns, rows] = total[1:] / factors / units
        values, vectors = torch.linalg.eigh(moment)
        edge = (2 * width) ** 0.5 * deviation / units  # the largest eigenvalue of the noise alone
        values, directions = _without_noise(values[-rank:], edge), vectors[:, -rank:].T
        # Whitening brings the strong directions down to a level, and leaves the others as they are.
        level = max(_LEVEL * edge, float(values[0]), 1 / width)
        kept = (level / values.clamp(min=level)).sqrt()
        energy = max(1 - float((values * (1 - kept**2)).sum()), level)  # the mean squared norm that is left
        radius = _radius(model, float(total[0]) / _CENTRED_LENGTH**0.5 / units) * energy**0.5

        # With many classes, each has fewer rows to outweigh the noise, so more is clipped.
        classes = model.linear.out_features
        error = _ERROR * (2 / classes) ** 0.5
        # The steps are as large as the loss's curvature allows, or as lets the noise in a logit reach about 1.
        stable = _STABLE_GAIN * error * classes * energy / level
        gain = min(stable, _NOISY_GAIN * units / self._rounds / max(deviation, 1e-30))
        scalars = {"radius": radius, "gain": gain, "loss_scale": 1 / (gain * error)}
        result = {"directions": directions.contiguous().half(), "cuts": (1 - kept).float()}
        return result | {name: torch.tensor(value) for name, value in scalars.items()}


def _without_noise(values: Tensor, edge: float) -> Tensor:
    """Noise lifts an eigenvalue v to v + edge² / 4v (Benaych-Georges and Nadakuditi, 2011), or hides it in `edge`."""
    return ((values + (values**2 - edge**2).clamp(min=0).sqrt()) / 2).where(values > edge, 0).clamp(max=1)


def training(classes: int) -> dict[str, Any]:
    """The default settings."""
    return TRAINING | ({"rounds": _MORE_ROUNDS} if classes > _FEW_CLASSES else {})


def stages(rounds: int) -> list[Statistic]:
    return [Mean(), SecondMoment(rounds)]
