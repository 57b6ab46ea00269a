"""Secret randomness for noise and sampling: ChaCha20, keyed by the operating system for every draw."""

import hashlib
import math
import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from torch import Tensor


def keystream(key: bytes, count: int) -> np.ndarray:
    """The first `count` 64-bit words of ChaCha20 under `key`, with a zero nonce."""
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
    return np.frombuffer(stream.update(bytes(8 * count)), "<u8")


class Source:
    """One draw's worth of randomness.

    With a `label`, the key is a hash of it: the draw repeats, anyone can predict it, and it gives no
    privacy. Without one, every call takes a new key that is never stored, so neither a fork nor a
    restart can repeat a draw.
    """

    def __init__(self, label: str | None = None) -> None:
        self._label = label

    def _words(self, count: int) -> np.ndarray:
        secret = self._label is None
        return keystream(
            secrets.token_bytes(32) if secret else hashlib.sha256(str(self._label).encode()).digest(), count
        )

    def poisson_sample(self, size: int, rate: float) -> Tensor:
        """The indices of a sample that holds each example independently, with probability at most `rate`."""
        if rate >= 1:
            return torch.arange(size)
        return torch.from_numpy(np.flatnonzero(self._words(size) < np.uint64(int(rate * 2**64))))

    def normal(self, count: int) -> Tensor:
        """Standard Gaussians in float64, by Box-Muller from 64-bit words. The tails end at 9.49 deviations."""
        pairs = (count + 1) // 2
        uniform = torch.from_numpy(self._words(2 * pairs).astype(np.float64)).add_(0.5).mul_(2.0**-64)
        radius, angle = uniform[:pairs].log_().mul_(-2).sqrt_(), uniform[pairs:].mul_(2 * math.pi)
        return torch.cat([radius * angle.cos(), radius * angle.sin()])[:count]
