"""A Walsh-Hadamard transform for any length: an orthonormal map with no entry above 2 / sqrt(length).

A stage pairs cell i of the first half with cell i of the second, and writes their sum and their difference, over the
root of 2, side by side (Pease 1968). If the length is odd, the last cell moves to the front instead, where the next
stage pairs it. So each stage is orthonormal, and doubles the cells that a value reaches. There are log2(length) stages,
rounded down.
"""

from typing import Any

import numpy as np

from fedsketch.kernels.compiling import compiled

Array = Any  # Numba's types are not NumPy's
_ROOT_HALF = 0.5**0.5


@compiled()
def _stage(low: Array, high: Array, pairs: Array, back: bool) -> None:
    if back:
        for i in range(len(low)):
            a, b = pairs[2 * i], pairs[2 * i + 1]
            low[i], high[i] = (a + b) * _ROOT_HALF, (a - b) * _ROOT_HALF
    else:
        for i in range(len(low)):
            a, b = low[i], high[i]
            pairs[2 * i], pairs[2 * i + 1] = (a + b) * _ROOT_HALF, (a - b) * _ROOT_HALF


@compiled()
def _stages(x: Array, y: Array, stages: int, back: bool) -> None:
    """From `x` to `y`, and then to and fro."""
    half, odd = len(x) // 2, len(x) % 2
    for _ in range(stages):
        halves, pairs = (y, x) if back else (x, y)
        _stage(halves[:half], halves[half:], pairs[odd:], back)
        if odd:
            y[-1 if back else 0] = x[0 if back else -1]
        x, y = y, x


def spread(row: np.ndarray, back: bool = False) -> None:
    """In place, for a contiguous float64 vector. With `back` it is the inverse, which is the transpose."""
    stages, spare = len(row).bit_length() - 1, np.empty_like(row)
    _stages(row, spare, stages, back)
    if stages % 2:
        row[:] = spare
