"""Tests whether a run's noisy sums hold anything but their noise. It reads them after the noise, so it is free.

If no unit adds anything, the cells of a sum are independent Gaussians of known variance. Two statistics then have
known distributions: the sums' energy, and their agreement with the way that the weights have already moved.
"""

import functools
import math
from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from fedsketch.federation import uploads
from fedsketch.federation.replica import Replica
from fedsketch.federation.server import Outcome
from fedsketch.privacy.correlated import band
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.sketch.quantising import dequantise, quantise

_LEVEL = 1e-4  # of each test in each round; over a run, pure noise passes one of them less than once in 100 times
_AGREEMENT_ROUNDS = 100  # each costs a sketch of the weights
_ROUNDING_MARGIN = 1.05  # the variance that rounding adds is known only so well
_CORRELATION = 2.0  # correlated noise at most doubles the variance of the total energy


@dataclass
class Tally:
    """All that carries over a stop."""

    found: bool = False  # whether the sums have differed from pure noise
    chance: float = 1.0  # that pure noise would look as unusual as the sums so far, by the stronger test
    rounds: int = 0  # whose sums could be tested
    cells: int = 0
    energy: float = 0.0  # in units of the noise's variance
    agreement: float = 0.0
    agreement_variance: float = 0.0


@functools.cache
def _quantising_share(bits: int) -> float:
    """The share by which quantising raises the variance of Gaussian noise."""
    noise = torch.randn(2**20, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    rounded = dequantise(quantise({"noise": noise}, bits))["noise"]
    return max(0.0, float(rounded.double().square().sum() / noise.double().square().sum()) - 1)


class Evidence:
    """Call `before_round` and `after_round` around each round. Both do nothing once a signal has been found."""

    def __init__(self, replica: Replica, first_weights: Tensor, tally: Tally) -> None:
        self._replica, self._plan, self._first, self.tally = replica, replica.setup.plan, first_weights, tally
        self._band = band(self._plan.bands)
        self._inverse = [1 / self._band[0]]  # a column of the band's inverse, as far as it has been needed
        self._round, self._direction = 0, torch.zeros(0)

    def before_round(self) -> None:
        """Fixes the direction of agreement before the round's noise is drawn, so that it is independent of it."""
        replica, plan, method = self._replica, self._plan, self._replica.method
        self._round, self._direction = replica.round, torch.zeros(0)
        independent = plan.noise and plan.bands == 1 and not method.traits.remembers
        if independent and not self.tally.found and self.tally.rounds < _AGREEMENT_ROUNDS:
            moved = self._first.to(replica.device) - replica.weights
            pieces = moved.split([p.numel() for p in replica.parameters.values()])
            named = {name: x.view(p.shape) for (name, p), x in zip(replica.parameters.items(), pieces, strict=True)}
            self._direction = FactoredSketch(method.layout, method.hash_seed(replica.round)).sketch(named)

    def after_round(self, outcome: Outcome) -> None:
        tally, sums = self.tally, [x for name, x in outcome.total.items() if name not in ("count", "signs")]
        if tally.found or not sums:
            return
        if self._plan.noise is None:
            tally.rounds, tally.found = tally.rounds + 1, any(bool(x.any()) for x in sums)
        elif not self._replica.method.traits.remembers:  # what a memory does to the noise is not known
            table = outcome.total["table"].double()
            self._add(table / math.sqrt(self._variance(len(table), outcome.present)))

    def _add(self, table: Tensor) -> None:
        """Takes a sum whose noise has variance 1."""
        tally = self.tally
        tally.rounds += 1
        tally.cells += len(table)
        tally.energy += float(table @ table)
        spread = _CORRELATION if self._plan.bands > 1 else 1
        chance = special.chdtrc(tally.cells / spread, tally.energy / spread)
        direction = self._direction.double()
        if 0 < (length := float(direction.norm())) < math.inf:  # a longer way is a better guide, and weighs more
            tally.agreement += math.sqrt(tally.rounds) * float(table @ direction) / length
            tally.agreement_variance += tally.rounds
            chance = min(chance, math.erfc(abs(tally.agreement) / math.sqrt(2 * tally.agreement_variance)))
        tally.chance, tally.found = float(chance), bool(chance < _LEVEL)

    def _variance(self, cells: int, present: int) -> float:
        """Of a cell of the round's sum, if `present` clients have sent their noise and nothing else."""
        setup, plan = self._replica.setup, self._plan
        assert plan.clip_norm is not None
        members = len(plan.cohort(self._round)) if plan.noise == "shared" else present
        noise = (plan.total_multiplier(members, present) * plan.clip_norm) ** 2 * self._correlated_gain()
        if plan.noise == "shared":
            rounding = present * setup.grid(members).step ** 2 / 12
        elif dither := uploads.dither_for(setup, cells):
            rounding = present * dither.step**2 / 12
        else:
            rounding = noise * _quantising_share(setup.bits) if setup.bits < 32 else 0.0
        return noise + _ROUNDING_MARGIN * rounding

    def _correlated_gain(self) -> float:
        """How much more variance correlated noise has, at this round's place in its cycle."""
        place = self._round % (self._plan.cycle or 1) if self._plan.bands > 1 else 0
        while len(self._inverse) <= place:
            earlier = zip(self._band[1:], reversed(self._inverse), strict=False)
            self._inverse.append(-sum(weight * x for weight, x in earlier) / self._band[0])
        return sum(x * x for x in self._inverse[: place + 1])
