"""Secret randomness for noise and sampling: ChaCha20, keyed by the operating system for every draw."""

import hashlib
import math
import secrets

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.kernels import noise
from fedsketch.kernels.noise_stream import keystream

__all__ = ["Source", "add_noise", "keystream"]


class Source:
    """One draw's worth of randomness.

    With a `label`, the key is a hash of it: the draw repeats, anyone can predict it, and it gives no
    privacy. Without one, every call takes a new key that is never stored, so neither a fork nor a
    restart can repeat a draw.
    """

    def __init__(self, label: str | None = None) -> None:
        self._label = label

    def key(self) -> bytes:
        """32 bytes: new at every call, or the label's hash."""
        return secrets.token_bytes(32) if self._label is None else hashlib.sha256(self._label.encode()).digest()

    def poisson_sample(self, size: int, rate: float) -> Tensor:
        """The indices of a sample that holds each example independently, with probability at most `rate`."""
        if rate >= 1:
            return torch.arange(size)
        return torch.from_numpy(np.flatnonzero(keystream(self.key(), size) < np.uint64(int(rate * 2**64))))


def add_noise(table: Tensor, deviation: float, source: Source) -> Tensor:
    """A new tensor like `table`, with Gaussian noise on every cell.

    Adding in float64 and rounding once hides the low bits that attacks on floating-point noise read.
    """
    if not table.is_floating_point():
        raise FedsketchError(f"noise is added to a floating-point table, not to one of {table.dtype}")
    if not 0 <= deviation < math.inf:
        raise FedsketchError(f"the noise's deviation must be finite and at least 0, not {deviation}")
    return noise.noised(table, float(deviation), source.key())
