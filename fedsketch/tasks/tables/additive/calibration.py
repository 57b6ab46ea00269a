"""The stage after training: one Newton step on the intercept, so that the mean prediction matches the mean label.

Clipping biases training against rare classes, long tails and units with many rows. This sum is hardly clipped.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.problem.statistic import Statistic, Tensors
from fedsketch.tasks.tables.additive.histograms import rows_of_unit
from fedsketch.tasks.tables.additive.model import Additive, pieces

_LIKELY_SHIFT = 0.3  # in logits or standard units; a step that the noise makes less certain than this is shrunk


def _on_grid(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Whole numbers of at most 21 bits, and the size of their unit. 1024 products of those add up exactly."""
    x = x.double().nan_to_num(0.0, 0.0, 0.0)
    unit = x.abs().amax(dim, keepdim=True).clamp(min=1e-30) / 2**21
    return (x / unit).round(), unit


def _outputs(model: Additive, numbers: Tensor, hashes: Tensor) -> Tensor:
    """The model's outputs in float64, with no rounding that depends on another row."""
    features, row_units = _on_grid(model.features(numbers, hashes), 1)
    weights, output_units = _on_grid(model.linear.weight.detach().T, 0)
    return model.outputs(features @ weights * row_units * output_units).nan_to_num(0.0)


def _scales(model: Additive) -> tuple[float, float]:
    """For the residuals and the curvatures, so that few rows exceed norm 1. More units can afford longer tails."""
    if model.classes:
        return (1.0, 2.0) if model.classes == 2 else (0.7, 1.0)
    return 1 / float(((model.units / model.most_rows).nan_to_num(1.0).clamp(900, 90_000) / 100).sqrt()), 0.3


def _terms(model: Additive, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's residual and curvature, for each of the linear layer's outputs."""
    if not model.classes:
        residuals = ((target.double() - model.label_mean) / model.label_scale - outputs)[:, None]
        return residuals, torch.ones_like(residuals)
    risks, kept = outputs.softmax(1), slice(int(model.classes == 2), None)
    residuals = F.one_hot(target.clamp(0, model.classes - 1), model.classes) - risks
    return residuals[:, kept], (risks * (1 - risks))[:, kept]


class Calibration(Statistic):
    """Sums the rows' residuals and curvatures. All rows weigh the same, but for those of the very largest units."""

    name, share = "calibration", 0.03

    def cells(self, model: nn.Module) -> int:
        assert isinstance(model, Additive)
        return 2 * len(model.offset)

    def bounded_sum(self, model: nn.Module, batch: Batch, units: Tensor) -> Tensor:
        assert isinstance(model, Additive)
        numbers, hashes, target = batch
        divisors = torch.maximum(rows_of_unit(units), model.most_rows.nan_to_num(1.0))
        total = torch.zeros(self.cells(model), dtype=torch.float64, device=units.device)
        for run in pieces(len(units), model.slots // 8):
            terms = _terms(model, _outputs(model, numbers[run], hashes[run]), target[run])
            rows = torch.cat([term * scale for term, scale in zip(terms, _scales(model), strict=True)], 1)
            rows = rows.nan_to_num(0.0).clamp(-1, 1)
            total += (rows / (rows.norm(dim=1).clamp(min=1) * divisors[run])[:, None]).sum(0)
        return total

    def finish(self, model: nn.Module, total: Tensor, deviation: float) -> Tensors:
        assert isinstance(model, Additive)
        scales = _scales(model)
        residuals, curvatures = (x / scale for x, scale in zip(total.double().cpu().chunk(2), scales, strict=True))
        curvatures = curvatures.clamp(min=max(deviation / scales[1], 1e-6))
        steps = residuals * curvatures / (curvatures**2 + (deviation / scales[0] / _LIKELY_SHIFT) ** 2)
        if model.classes > 2:
            steps *= 1 - model.class_shares.cpu()  # the other classes' steps do the rest
        return {"offset": model.offset.cpu() + steps.clamp(-2, 2).float()}

    def apply(self, model: nn.Module, result: Tensors) -> None:
        assert isinstance(model, Additive)
        model.store(result)
