"""Server noise that partly cancels over a cycle of rounds (DP-FTRL; Kairouz et al. 2021, Choquette-Choo et al. 2023).

Let X hold a cycle's sums, a row for each round, and let B be lower triangular with columns of norm at most 1. A client
joins one round of the cycle, so it moves B X by at most the bound, and B X + Z is one Gaussian mechanism, even though
later rows depend on earlier outputs (Denisov et al. 2022). The server uses X + inv(B) Z, which is post-processing.
B is a band of the square root of the matrix of running sums, which keeps the noise in those sums small.
"""

import math
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

MOST_BANDS = 64


def band(length: int) -> list[float]:
    """A column of B, from the diagonal down."""
    column = [1.0]
    for i in range(1, length):
        column.append(column[-1] * (i - 0.5) / i)
    return [x / math.hypot(*column) for x in column]


class CorrelatedNoise:
    """`draw(round, like)` is a row of Z. The rows that are remembered live in this process alone.

    Rows that it has not made, as after a restart, are drawn anew. The rest of the cycle is then a mechanism of its own,
    on clients that the first part did not hold, with further independent noise.
    """

    def __init__(self, cycle: int, bands: int, draw: Callable[[int, Tensor], Tensor]) -> None:
        self._cycle, self._band, self._draw = cycle, band(bands), draw
        self._earlier: deque[Tensor] = deque(maxlen=bands - 1)  # the latest first
        self._next = 0
        self._inverse = [1 / self._band[0]]  # a column of inv(B), as far as it has been needed

    def added(self, total: Tensor, round: int) -> Tensor:
        first = round - round % self._cycle
        if not first < self._next <= round:
            self._earlier.clear()
            self._next = first
        for row in range(self._next, round + 1):
            noise = self._draw(row, torch.zeros_like(total, dtype=torch.float64))
            for weight, earlier in zip(self._band[1:], self._earlier, strict=False):
                noise.sub_(earlier, alpha=weight)
            self._earlier.appendleft(noise.div_(self._band[0]))
        self._next = round + 1
        return total + noise

    def variance_in(self, round: int) -> float:
        """How many times the variance of independent noise this round's has."""
        place = round % self._cycle
        while len(self._inverse) <= place:
            earlier = zip(self._band[1:], reversed(self._inverse), strict=False)
            self._inverse.append(-sum(weight * x for weight, x in earlier) / self._band[0])
        return sum(x * x for x in self._inverse[: place + 1])
