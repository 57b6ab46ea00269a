"""The server sets the clip norm and the compression of later rounds from noisy sums, which is post-processing."""

import contextlib
import math

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.federation.replica import Replica
from fedsketch.methods.base import Tensors
from fedsketch.privacy.plan import MOST_GAIN
from fedsketch.sketch.layout import Layout

_CLIP_RATE = 0.2  # Andrew et al. 2021
_MEMORY = 0.9  # of the estimates of each parameter's energy
_RUNGS = [float(f"{2 ** (n / 2):.3g}") for n in range(25)]  # from 1 to 4096
_FIRST = 32.0


def energies(table: Tensor, layout: Layout) -> Tensor:
    """The squared norm of each parameter's cells."""
    whole, rows = table[: layout.whole_cells], table[layout.whole_cells :].view(layout.rows, -1)
    parts = [(whole if b.whole else rows)[..., b.start : b.start + b.cells] for b in layout.blocks]
    return torch.stack([part.double().square().sum() for part in parts]).cpu()


def error_factors(layout: Layout) -> Tensor:
    """Unsketching errs by these multiples of each parameter's energy, in expected squared norm."""
    return torch.tensor([(math.prod(b.shape) / max(b.cells, 1) - 1) / layout.rows for b in layout.blocks]).double()


class Controller:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._settings, self._plan = replica, replica.settings, replica.setup.plan
        self.gain = 1.0  # the first clip norm over the present one
        self._energies = torch.zeros(0, dtype=torch.float64)  # of the sum before its noise, by parameter
        self._ladder: dict[float, Tensor] = {}
        if self._settings.compression == "auto":
            self._find_ladder()

    def _find_ladder(self) -> None:
        """The compressions that the model allows and that differ."""
        cells = {}
        with contextlib.suppress(FedsketchError):
            for rung in _RUNGS:
                cells[self._replica.method_at(rung).cells] = rung
        self._ladder = {rung: error_factors(self._replica.method_at(rung).layout) for rung in cells.values()}
        self._replica.compression = min(self._ladder, key=lambda rung: abs(math.log(rung / _FIRST)))

    def observe(self, total: Tensors, multiplier: float) -> dict[str, float]:
        """Takes a round's sum, whose noise is `multiplier` clip norms. Returns figures of that round."""
        figures: dict[str, float] = {}
        if self._plan.count_share:
            figures |= self._adapt_clip_norm(float(total["count"]))
        if self._ladder and multiplier:  # an empty cohort's sum has no noise to measure against
            figures |= self._adapt_compression(total["table"], multiplier)
        return figures

    def _adapt_clip_norm(self, count: float) -> dict[str, float]:
        plan = self._plan
        assert plan.clip_norm is not None and self._settings.clip_quantile is not None
        units = self._replica.setup.expected * plan.local_steps
        whole = 0.5 + count / (2 * plan.count_share * plan.clip_norm * units)
        figures = {"clipping/norm": plan.table_bound / self.gain, "clipping/unclipped": whole}
        self.gain *= math.exp(_CLIP_RATE * min(max(whole - self._settings.clip_quantile, -2), 2))
        self.gain = min(max(self.gain, 1 / MOST_GAIN), MOST_GAIN)
        return figures

    def _adapt_compression(self, table: Tensor, multiplier: float) -> dict[str, float]:
        replica, layout = self._replica, self._replica.method.layout
        assert self._plan.clip_norm is not None and self._settings.sketch_error is not None
        variance = (multiplier * self._plan.clip_norm) ** 2
        seen = energies(table, layout) - variance * energies(torch.ones_like(table), layout)
        self._energies = seen.lerp(self._energies, _MEMORY) if len(self._energies) else seen
        errors = {
            rung: max(0.0, float(factors @ self._energies)) / (variance * layout.parameters)
            for rung, factors in self._ladder.items()
        }
        figures = {"compression/ratio": replica.compression, "compression/sketch_error": errors[replica.compression]}
        # It moves a rung at a time: an estimate is noisier, the further it looks beyond the present one.
        rungs, at = list(errors), list(errors).index(replica.compression)
        near = rungs[max(at - 1, 0) : at + 2]
        replica.compression = max((r for r in near if errors[r] <= self._settings.sketch_error), default=near[0])
        return figures

    def export(self) -> Tensors:
        return {"gain": torch.tensor([self.gain], dtype=torch.float64), "energies": self._energies}

    def restore(self, state: Tensors) -> None:
        self.gain, self._energies = float(state["gain"]), state["energies"].cpu()
