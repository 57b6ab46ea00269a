"""Rounding that is sound before the server's noise: subtractive dither, on a public grid.

Ordinary rounding can move a table by more than the bound. Here the client adds a secret uniform number to each cell
before it rounds down, and the server, which gets the key, takes it off again. The error is then uniform over one step
whatever the table (Schuchman's condition), so to anyone without the key it is independent noise, which is
post-processing. Clamping to the grid's range never widens the distance between two tables.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsketch.kernels.reference import wide
from fedsketch.privacy.randomness import keystream

_SIGNS = 1.0 - 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")  # of each byte


def _uniform(key: bytes, count: int) -> np.ndarray:
    return keystream(key, (count + 1) // 2).view("<u4")[:count] * 2.0**-32


@dataclass(frozen=True)
class Dither:
    step: float
    bits: int

    @property
    def _top(self) -> int:
        return 2**self.bits - 1

    def encode(self, table: Tensor, key: bytes) -> Tensor:
        """Integers from 0 to 2^bits - 1."""
        return self.encode_each([table], [key])[0]

    def encode_each(self, tables: Sequence[Tensor], keys: Sequence[bytes]) -> Tensor:
        """A row for each table. Several take less time together than one by one."""
        with np.errstate(all="ignore"):  # no warning may tell of a table
            steps = self.rotated(np.array([wide(x).numpy(force=True) for x in tables], np.float64), keys)
            steps /= self.step
            steps += self._top / 2
            steps.clip(0, self._top, out=steps)
            for row, key in zip(steps, keys, strict=True):
                row += _uniform(key, len(row))
            return torch.from_numpy(steps.astype(np.int32))

    def decode(self, levels: Tensor, key: bytes) -> Tensor:
        return torch.from_numpy(self.rotated_back(self.subtracted(levels, key)[None], [key])[0])

    def subtracted(self, levels: Tensor, key: bytes) -> np.ndarray:
        """The first half of `decode`. It has the norm of the result."""
        steps = levels.numpy(force=True) - _uniform(key, levels.numel())
        steps -= self._top / 2 - 0.5
        steps *= self.step
        return steps

    def rotated(self, tables: np.ndarray, keys: Sequence[bytes]) -> np.ndarray:
        """In place, as is `rotated_back`."""
        return tables

    def rotated_back(self, tables: np.ndarray, keys: Sequence[bytes]) -> np.ndarray:
        return tables


class RotatedDither(Dither):
    """The same after a random rotation: signs, and then an orthonormal transform (kernels/butterflies.py).

    Where a client's examples are alike, a few cells hold much of its table, and the grid's range would cut them off.
    A rotation spreads them over all the cells. It changes no distance and does not depend on the table, so for each
    rotation the argument above holds as it stands. The signs come from another stream than the dither.
    """

    def rotated(self, tables: np.ndarray, keys: Sequence[bytes]) -> np.ndarray:
        return _spread(_signed(tables, keys), back=False)

    def rotated_back(self, tables: np.ndarray, keys: Sequence[bytes]) -> np.ndarray:
        return _signed(_spread(tables, back=True), keys)


def _spread(tables: np.ndarray, back: bool) -> np.ndarray:
    from fedsketch.kernels import butterflies  # Numba, which other uploads do not need

    for row in tables:
        butterflies.spread(row, back)
    return tables


def _signed(tables: np.ndarray, keys: Sequence[bytes]) -> np.ndarray:
    for row, key in zip(tables, keys, strict=True):
        words = keystream(hashlib.sha256(b"signs" + key).digest(), -(-len(row) // 64))
        row *= _SIGNS.take(words.view(np.uint8), axis=0).ravel()[: len(row)]
    return tables
