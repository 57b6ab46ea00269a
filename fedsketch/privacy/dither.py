"""Rounding that is sound before the server's noise: subtractive dither, on a public grid.

Ordinary rounding can move a table by more than the bound. Here the client adds a secret uniform number to each cell
before it rounds down, and the server, which gets the key, takes it off again. The error is then uniform over one step
whatever the table (Schuchman's condition), so to anyone without the key it is independent noise, which is
post-processing. Clamping to the grid's range never widens the distance between two tables.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsketch.privacy.randomness import keystream


def _uniform(key: bytes, count: int) -> Tensor:
    words = keystream(key, (count + 1) // 2).view("<u4")[:count]
    return torch.from_numpy(np.multiply(words, 2.0**-32))


@dataclass(frozen=True)
class Dither:
    step: float
    bits: int

    @property
    def _top(self) -> int:
        return 2**self.bits - 1

    def encode(self, table: Tensor, key: bytes) -> Tensor:
        """Integers from 0 to 2^bits - 1."""
        steps = table.cpu().double().div(self.step).add_(self._top / 2).clamp_(0, self._top)
        return steps.add_(_uniform(key, len(table))).int()

    def decode(self, levels: Tensor, key: bytes) -> Tensor:
        return _uniform(key, len(levels)).neg_().add_(levels.cpu()).sub_(self._top / 2 - 0.5).mul_(self.step)
