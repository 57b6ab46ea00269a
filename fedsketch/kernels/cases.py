"""The made-up calls on which the CuPy kernels are checked.

Values are small whole numbers, which every type holds and adds exactly, so no setting of precision fails a check. Sizes
fit no tile, and span several blocks and more than one word of signs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsketch.kernels.checked import Case
from fedsketch.kernels.hashing import GOLDEN, RotatedHash


def whole_numbers(*shape: int, seed: int = 0) -> Tensor:
    """From -15 to 15. Torch's and NumPy's own generators are left as they are."""
    return torch.from_numpy(np.random.default_rng(seed).integers(-15, 16, shape, np.int8).astype(np.float32))


def first_argument(args: tuple, _: Any) -> tuple[Tensor]:
    """The outcome of a kernel that works in place."""
    return (args[0],)


def _hash(rows: int, scale: int, chunks: int = 5) -> RotatedHash:
    columns = 1031 * scale
    return RotatedHash(chunks * columns - 7, columns, rows, GOLDEN)


def _table(rows: int, scale: int, chunks: int = 5) -> tuple[Tensor, RotatedHash]:
    hash = _hash(rows, scale, chunks)
    return whole_numbers(rows, hash.columns), hash


def _accumulate(rows: int, scale: int) -> tuple:
    table, hash = _table(rows, scale, 35)
    return table, whole_numbers(hash.size, seed=1), hash


def _medians(rows: int, scale: int) -> tuple:
    table, hash = _table(rows, scale)
    return table, hash, torch.arange(0, hash.size, 3, device="cpu")


def _above(rows: int, scale: int) -> tuple:
    """Most cells clear the bar, so that some medians do however many rows there are. The room runs out once."""
    table, hash = _table(rows, scale)
    return table, hash, 2.0 if rows > 9 else 11.0, 4


_FOLD = RotatedHash(235, 7, 1, GOLDEN)

SKETCH = {
    "accumulate": Case(_accumulate, first_argument, rows=5),
    "unsketch": Case(_table, rows=5),
    "fold": Case(lambda _, scale: (whole_numbers(3 * scale, _FOLD.size, 19), _FOLD)),
    "unfold": Case(lambda _, scale: (whole_numbers(3 * scale, _FOLD.columns, 19), _FOLD)),
    "medians": Case(_medians, rows=5),
    "above": Case(_above, rows=5),
}


def _noise(_: int, scale: int) -> tuple:
    """Under a key that everyone knows, at a place where neither the cipher's counter nor its nonce is zero."""
    return whole_numbers(4101 * scale), whole_numbers(4101 * scale, seed=1), 3.0, bytes(range(32)), 2**35 + 2**20


NOISE = {"add": Case(_noise, first_argument)}
