"""Rounding that is sound before the server's noise: subtractive dither, on a public grid.

Ordinary rounding can move a table by more than the bound. Here the client adds a secret uniform number to each cell
before it rounds down, and the server, which gets the key, takes it off again. The error is then uniform over one step
whatever the table (Schuchman's condition), so to anyone without the key it is independent noise, which is
post-processing. Clamping to the grid's range never widens the distance between two tables.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from scipy import fft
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


class RotatedDither(Dither):
    """The same after a random rotation: signs, and then the orthonormal cosine transform.

    Where a client's examples are alike, a few cells hold much of its table, and the grid's range would cut them off.
    A rotation spreads them over all the cells. It changes no distance and does not depend on the table, so for each
    rotation the argument above holds as it stands. The signs come from another stream than the dither.
    """

    def encode(self, table: Tensor, key: bytes) -> Tensor:
        rotated = fft.dct(table.cpu().double().numpy() * _signs(key, len(table)), norm="ortho")
        return super().encode(torch.from_numpy(rotated), key)

    def decode(self, levels: Tensor, key: bytes) -> Tensor:
        return torch.from_numpy(fft.idct(super().decode(levels, key).numpy(), norm="ortho") * _signs(key, len(levels)))


def _signs(key: bytes, count: int) -> np.ndarray:
    words = keystream(hashlib.sha256(b"signs" + key).digest(), -(-count // 64)).astype("<u8")
    return 1.0 - 2.0 * np.unpackbits(words.view(np.uint8), count=count, bitorder="little")
