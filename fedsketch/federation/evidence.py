"""Tests whether a run's noisy sums hold anything but their noise. It reads them after the noise, so it is free.

If no unit adds anything, the cells of a sum are independent Gaussians of known variance. Two statistics then have
known distributions: the sums' energy, and their agreement with the way that the weights have already moved.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch.federation.replica import Replica
from fedsketch.methods import WorkerMethod
from fedsketch.privacy.mechanisms.base import Noised
from fedsketch.sketch.factored import FactoredSketch

_LEVEL = 1e-4  # of each test in each round; over a run, pure noise passes one of them less than once in 100 times
_AGREEMENT_ROUNDS = 100  # each costs a sketch of the weights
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


class Evidence:
    """Call `before_round` and `after_round` around each round. Both do nothing once a signal has been found."""

    def __init__(self, replica: Replica, first_weights: Tensor, tally: Tally) -> None:
        self._replica, self._plan, self._first, self.tally = replica, replica.setup.plan, first_weights, tally
        self._direction = torch.zeros(0)
        self._knows_noise = not isinstance(replica.method, WorkerMethod)  # such a method reshapes it

    def before_round(self) -> None:
        """Fixes the direction of agreement before the round's noise is drawn, so that it is independent of it."""
        replica, plan, method = self._replica, self._plan, self._replica.method
        self._direction = torch.zeros(0)
        independent = plan.noise and plan.bands == 1 and self._knows_noise
        if independent and not self.tally.found and self.tally.rounds < _AGREEMENT_ROUNDS:
            moved = self._first.to(replica.device) - replica.weights
            pieces = moved.split([p.numel() for p in replica.parameters.values()])
            named = {name: x.view(p.shape) for (name, p), x in zip(replica.parameters.items(), pieces, strict=True)}
            self._direction = FactoredSketch(method.layout, method.hash_seed(replica.round)).sketch(named)

    def after_round(self, total: Noised) -> None:
        tally, sums = self.tally, [x for name, x in total.parts.items() if name not in ("count", "signs")]
        if tally.found or not sums:
            return
        if self._plan.noise is None:
            tally.rounds, tally.found = tally.rounds + 1, any(bool(x.any()) for x in sums)
        elif self._knows_noise and total.variance:
            self._add(total.parts["table"].double() / math.sqrt(total.variance))

    def _add(self, table: Tensor) -> None:
        """Takes a sum whose noise has variance 1."""
        tally = self.tally
        tally.rounds += 1
        tally.cells += len(table)
        tally.energy += float(table @ table)
        spread = _CORRELATION if self._plan.bands > 1 else 1
        halves = torch.tensor([tally.cells, tally.energy], dtype=torch.float64) / (2 * spread)
        chance = float(torch.special.gammaincc(*halves))  # the chi-squared distribution's tail
        direction = self._direction.double()
        if 0 < (length := float(direction.norm())) < math.inf:  # a longer way is a better guide, and weighs more
            tally.agreement += math.sqrt(tally.rounds) * float(table @ direction) / length
            tally.agreement_variance += tally.rounds
            chance = min(chance, math.erfc(abs(tally.agreement) / math.sqrt(2 * tally.agreement_variance)))
        tally.chance, tally.found = chance, chance < _LEVEL
