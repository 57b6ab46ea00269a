"""Real numbers as integers modulo 2^bits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.privacy.secure_sum.terms import LEAST_BITS, MOST_BITS, require_bits, require_cohort

STEPS_PER_DEVIATION = 4  # the proof in docs/secure-sum.md rests on this
TAIL = 10.27  # no draw of the sampler is as many deviations from zero (docs/noise.md)


@dataclass(frozen=True)
class Grid:
    step: float
    bits: int

    def __post_init__(self) -> None:
        require_bits(self.bits)
        if not 0 < self.step < math.inf:
            raise FedsketchError(f"a grid's step must be positive and finite, not {self.step:g}")

    @classmethod
    def fitting(cls, share_deviation: float, largest_sum: float, members: int) -> "Grid":
        """The fewest bits in which no total overflows, and then the finest step. The arguments must be public."""
        require_cohort(members)
        if not (0 < share_deviation < math.inf and 0 <= largest_sum < math.inf):
            raise FedsketchError(
                f"a secure sum needs some noise and a finite bound on its total, "
                f"not a deviation of {share_deviation:g} and a bound of {largest_sum:g}"
            )
        reach = largest_sum + members * TAIL * share_deviation
        for bits in range(LEAST_BITS, MOST_BITS + 1):
            step = reach / (2 ** (bits - 1) - 1 - members / 2)  # each member's rounding adds up to half a step
            if step <= share_deviation / STEPS_PER_DEVIATION:
                return cls(step, bits)
        raise FedsketchError(
            f"a total of up to {largest_sum:g} with noise shares of {share_deviation:g} does not fit the {MOST_BITS} "
            "bits of a secure sum's cell: use more noise, fewer examples or clients, or --noise worker"
        )

    @classmethod
    def widest(cls, share_deviation: float) -> "Grid":
        """For a total of unknown size. One beyond two million deviations of a share wraps round."""
        return cls(share_deviation / STEPS_PER_DEVIATION, MOST_BITS)

    def encode(self, values: Tensor) -> Tensor:
        """The nearest steps, modulo 2^bits. Saturating would not commute with the sum, and would void the proof."""
        steps = (values.double() / self.step).round_()
        modulus = 2.0**self.bits
        steps -= (steps / modulus).floor_().mul_(modulus)  # exact, however large the value
        if steps.sum().isnan():
            raise FedsketchError("a secure sum takes only finite values")
        return steps.to(torch.int64)

    def decode(self, total: Tensor) -> Tensor:
        half = 2 ** (self.bits - 1)
        return (((total + half) & (2 * half - 1)) - half).double().mul_(self.step)
