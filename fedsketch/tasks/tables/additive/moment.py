"""The third stage: the second moment of the slots, which whitens them and so sets the size of every training step."""

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.problem.statistic import Statistic, Tensors
from fedsketch.tasks.tables.additive.histograms import rows_of_unit
from fedsketch.tasks.tables.additive.model import UNIT, Additive, pieces

# Directions whose variance is below the ridge learn slowly. It is the sum of these two.
_NOISE_RIDGE = 2.5  # times the root of the slots: above the noise's largest eigenvalue, so that no step overshoots
_SAMPLE_RIDGE = 15.0  # over the information in the labels: few units cannot support a fine curve, even without noise
# The residual at which a usual row's gradient is clipped: of a risk, and of a number in standard units.
_CLASS_RESIDUAL, _NUMBER_RESIDUAL = 0.8, 1.5
# Clipping harder trades noise for bias. That pays above this much noise in a prediction, down to this part of the norm.
_SLIGHT_NOISE, _HARDEST_CLIP = 0.015, 0.6
_STEP = 0.9  # of a Newton step, since momentum adds the rest
_LEAST_CURVATURE = 1 / 12  # a rare class has little at first, and more as soon as some risks grow


def _live(model: Additive) -> int:
    """The slots that are in use come first."""
    return max(int(model.scale.count_nonzero()), 1)


def _triangle(size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The upper triangle's rows and columns, and the weights that give it the norm of the whole symmetric matrix."""
    rows, columns = torch.triu_indices(size, size, device=device)
    return rows, columns, (1 + (rows != columns).double()).sqrt()


class SecondMoment(Statistic):
    """Sums the outer products of the rows' slots, each clipped to the usual norm."""

    name, share = "correlations", 0.10

    def cells(self, model: nn.Module) -> int:
        assert isinstance(model, Additive)
        return _live(model) * (_live(model) + 1) // 2

    def most_cells(self, model: nn.Module) -> int:
        assert isinstance(model, Additive)
        return model.slots * (model.slots + 1) // 2

    def bounded_sum(self, model: nn.Module, batch: Batch, units: Tensor) -> Tensor:
        assert isinstance(model, Additive)
        numbers, hashes, _ = batch
        live, rows = _live(model), rows_of_unit(units)
        least = (model.radius.double().nan_to_num(1.0).clamp(1, 1e3) * UNIT) ** 2
        total = torch.zeros(live, live, dtype=torch.float64, device=units.device)
        for run in pieces(len(units), model.slots):
            x = model.encode(numbers[run], hashes[run])[:, :live].double()
            x /= (torch.maximum(x.square().sum(1), least) * rows[run]).sqrt()[:, None]
            total.addmm_(x.T, x)
        first, second, weights = _triangle(live, units.device)
        return total[first, second] * weights

    def finish(self, model: nn.Module, total: Tensor, deviation: float) -> Tensors:
        assert isinstance(model, Additive)
        live, units, shares = _live(model), float(model.units), model.class_shares.double().cpu()
        first, second, weights = _triangle(live, torch.device("cpu"))
        moment = torch.zeros(live, live, dtype=torch.float64)
        moment[first, second] = moment[second, first] = total.double().cpu() / weights
        # The constant slot's own entry is the rows' total weight, which clipping has lowered.
        whole = units / float(model.radius) ** 2
        weight = min(max(float(moment[0, 0]), whole / 2), whole)
        values, vectors = torch.linalg.eigh(moment / weight)
        values = values.clamp(min=0)

        curvature = float((shares * (1 - shares)).max()) if model.classes else 1.0
        information = units * min(curvature, 0.25)
        ridge = _NOISE_RIDGE * live**0.5 * deviation / weight + _SAMPLE_RIDGE / information + 1e-4
        spread = float((values / (values + ridge)).sum().clamp(min=1).sqrt())  # the usual norm of a whitened row
        rows = float(model.mean_rows)
        noise = deviation * spread**2 * len(model.offset) ** 0.5 / units
        harder = max((_SLIGHT_NOISE / max(noise, _SLIGHT_NOISE)) ** 0.25, _HARDEST_CLIP)
        clip = (_CLASS_RESIDUAL if model.classes else _NUMBER_RESIDUAL) * harder * spread * rows
        gain = _STEP / max(curvature, _LEAST_CURVATURE) * clip / rows

        basis, scale = torch.zeros(model.slots, model.slots), torch.zeros(model.slots)
        basis[:live, :live], scale[:live] = vectors * 32767, gain / (values + ridge).sqrt() / 32767 / UNIT
        logs = shares.log()
        offset = logs if model.classes > 2 else logs.diff() if model.classes else torch.zeros(1)
        return {
            "basis": basis.round().to(torch.int16),
            "basis_scale": scale,
            "loss_scale": torch.tensor(1 / (gain * clip)),
            "offset": offset.float(),
        }

    def apply(self, model: nn.Module, result: Tensors) -> None:
        assert isinstance(model, Additive)
        model.store(result)
