"""The server sets the clip norm and the compression of later rounds from noisy sums, which is post-processing."""

import contextlib
import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.federation.replica import Replica
from fedsketch.methods.base import Tensors
from fedsketch.privacy import rules
from fedsketch.sketch.layout import Layout

_CLIP_RATE = 0.2  # Andrew et al. 2021
_MEMORY = 0.9  # of the estimates of each parameter's energy
_LEVELS = [float(f"{2 ** (n / 2):.3g}") for n in range(25)]  # from 1 to 4096
_FIRST = 32.0


def energies(table: Tensor, layout: Layout) -> Tensor:
    """The squared norm of each parameter's cells."""
    whole, rows = table[: layout.whole_cells], table[layout.whole_cells :].view(layout.rows, -1)
    parts = [(whole if b.whole else rows)[..., b.start : b.start + b.cells] for b in layout.blocks]
    return torch.stack([part.double().square().sum() for part in parts]).cpu()


def error_factors(layout: Layout) -> Tensor:
    """Unsketching errs by these multiples of each parameter's energy, in expected squared norm."""
    return torch.tensor([(math.prod(b.shape) / max(b.cells, 1) - 1) / layout.rows for b in layout.blocks]).double()


class Controller(ABC):
    @abstractmethod
    def observe(self, total: Tensors, multiplier: float) -> dict[str, float]:
        """Takes a round's sum, whose noise is `multiplier` clip norms. Returns figures of that round."""

    @abstractmethod
    def export(self) -> Tensors: ...

    @abstractmethod
    def restore(self, state: Tensors) -> None: ...


class AdaptiveClipping(Controller):
    """Moves the clip norm towards the one that leaves a `quantile` of the units whole."""

    def __init__(self, replica: Replica, quantile: float) -> None:
        self._replica, self._quantile = replica, quantile

    def observe(self, total: Tensors, multiplier: float) -> dict[str, float]:
        replica, plan = self._replica, self._replica.setup.plan
        assert plan.clip_norm is not None
        units, most = replica.units * plan.local_steps, rules.most_clip_scale(plan)
        whole = 0.5 + float(total["count"]) / (2 * plan.count_share * plan.clip_norm * units)
        figures = {"clipping/norm": plan.sketch_bound / replica.clip_scale, "clipping/unclipped": whole}
        scale = replica.clip_scale * math.exp(_CLIP_RATE * min(max(whole - self._quantile, -2), 2))
        replica.clip_scale = min(max(scale, 1 / most), most)
        return figures

    def export(self) -> Tensors:
        return {"gain": torch.tensor([self._replica.clip_scale], dtype=torch.float64)}

    def restore(self, state: Tensors) -> None:
        self._replica.clip_scale = float(state["gain"])


class AutoCompression(Controller):
    """Seeks the highest compression at which the sketch's variance is at most `sketch_error` times the noise's.

    It makes no message smaller than `least_bytes`.
    """

    def __init__(self, replica: Replica, sketch_error: float, least_bytes: int = 0) -> None:
        self._replica, self._sketch_error = replica, sketch_error
        self._energies = torch.zeros(0, dtype=torch.float64)  # of the sum before its noise, by parameter
        by_cells, most = {}, max(1, 4 * len(replica.weights) / max(least_bytes, 1))
        with contextlib.suppress(FedsketchError):  # at the first level that the model does not allow
            for level in (level for level in _LEVELS if level <= most or not least_bytes):
                by_cells[replica.method_at(level).cells] = level
        self._factors = {level: error_factors(replica.method_at(level).layout) for level in by_cells.values()}
        replica.compression = min(self._factors, key=lambda level: abs(math.log(level / _FIRST)))

    def observe(self, total: Tensors, multiplier: float) -> dict[str, float]:
        if not multiplier:  # an empty cohort's sum has no noise to measure against
            return {}
        replica, layout, table = self._replica, self._replica.method.layout, total["table"]
        variance = (multiplier * (replica.setup.plan.clip_norm or 0)) ** 2
        seen = energies(table, layout) - variance * energies(torch.ones_like(table), layout)
        self._energies = seen.lerp(self._energies, _MEMORY) if len(self._energies) else seen
        errors = {
            level: max(0.0, float(factors @ self._energies)) / (variance * layout.parameters)
            for level, factors in self._factors.items()
        }
        figures = {"compression/ratio": replica.compression, "compression/sketch_error": errors[replica.compression]}
        # It moves a level at a time: an estimate is noisier, the further it looks beyond the present one.
        levels, at = list(errors), list(errors).index(replica.compression)
        near = levels[max(at - 1, 0) : at + 2]
        replica.compression = max((level for level in near if errors[level] <= self._sketch_error), default=near[0])
        return figures

    def export(self) -> Tensors:
        return {"energies": self._energies}

    def restore(self, state: Tensors) -> None:
        self._energies = state["energies"].cpu()
