"""The CPU's noise kernel: Box-Muller on pieces of the stream, on as many threads as torch uses.

The logarithm, sine and cosine are Taylor series that reach float64's last place on a reduced range. Unlike calls to
the C library they vectorise, and they have no branch or table whose timing could depend on the noise.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsketch.kernels.compiling import compiled
from fedsketch.kernels.noise_stream import PIECE, SPAN, cipher_at, fill

Array = Any  # Numba's types are not NumPy's
F: Any = np.float64
S: Any = np.int64
_ATANH = tuple(1 / n for n in range(21, 0, -2))
_SINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(17, 0, -2))
_COSINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(16, -1, -2))
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))

_compiled = compiled(fastmath={"contract"})


@_compiled
def _series(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@_compiled
def _gaussians(words: Array, out: Array) -> None:
    for i in range(len(words) // 2):
        high, low = words[2 * i], S(words[2 * i + 1])
        bits = F((F(high) + ((low & 2047) + 0.5) * 2.0**-11) * 2.0**-64).view(np.int64)
        exponent = (bits - _ROOT_HALF) >> 52
        mantissa = S(bits - (exponent << 52)).view(np.float64)  # between the roots of 1/2 and 2
        s = (mantissa - 1) / (mantissa + 1)
        radius = math.sqrt(-2 * math.log(2) * exponent - 4 * s * _series(_ATANH, s * s))

        quarters = ((low >> 61) + 1) >> 1  # the nearest multiple of a right angle
        x = ((low >> 11) - (quarters << 51) + 0.5) * (math.pi * 2.0**-52)
        cosine, sine = _series(_COSINE, x * x), x * _series(_SINE, x * x)
        radius = -radius if quarters & 2 else radius
        out[2 * i] = radius * (-sine if quarters & 1 else cosine)
        out[2 * i + 1] = radius * (cosine if quarters & 1 else sine)


@_compiled
def _add(out: Array, table: Array, deviation: float, words: Array, gaussians: Array) -> None:
    _gaussians(words, gaussians)
    for i in range(len(out)):
        out[i] = F(table[i]) + deviation * gaussians[i]


def add(out: Tensor, table: Tensor, deviation: float, key: bytes, first: int) -> None:
    """`out = table + deviation * gaussians[first:]`, where `first` starts a span."""
    outs, cells = out.numpy(), table.numpy()

    def span(start: int) -> None:
        cipher, end = cipher_at(key, first + start), min(start + SPAN, len(cells))
        words, gaussians = np.empty(PIECE, np.uint64), np.empty(PIECE)
        for at in range(start, end, PIECE):
            used = words[: end - at + 1 & ~1]  # whole pairs
            fill(used, cipher)
            _add(outs[at : at + PIECE], cells[at : at + PIECE], deviation, used, gaussians)

    starts = range(0, len(cells), SPAN)
    threads = min(torch.get_num_threads(), len(starts))
    if threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(span, starts))
    else:
        for start in starts:
            span(start)
