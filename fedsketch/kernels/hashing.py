"""The rotated hash. It is part of the wire format (docs/formats.md): golden tests fix every constant.

A vector is cut into chunks of `columns` values. Each row rotates each chunk by its own offset and
flips signs. Two coordinates of one chunk never collide, and two others do with probability
1 / columns. Kernels compute offsets and signs from the key as they go, so no table exists.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError

GOLDEN = 0x9E3779B97F4A7C15
MIX64 = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
MIX32 = (0x7FEB352D, 0x846CA68B)
_LOW32, _LOW64 = 2**32 - 1, 2**64 - 1


def derive(key: int, *labels: int) -> int:
    """A public 64-bit key for each path of labels: output number `label` of SplitMix64, repeatedly."""
    for label in labels:
        key = (key + (label + 1) * GOLDEN) & _LOW64
        key = ((key ^ key >> 30) * MIX64[0]) & _LOW64
        key = ((key ^ key >> 27) * MIX64[1]) & _LOW64
        key ^= key >> 31
    return key


def _mix(x: Tensor) -> Tensor:
    x = x & _LOW32
    x = ((x ^ x >> 16) * MIX32[0]) & _LOW32
    x = ((x ^ x >> 15) * MIX32[1]) & _LOW32
    return x ^ x >> 16


@dataclass(frozen=True)
class RotatedHash:
    """Sends each of `size` coordinates to one signed bucket in each of `rows` rows of `columns`."""

    size: int
    columns: int
    rows: int
    key: int

    def __post_init__(self) -> None:
        if min(self.size, self.columns, self.rows) < 1:
            raise FedsketchError(f"a sketch needs d, c and r of at least 1, not {self.describe()}")
        if self.columns >= 2**31 or self.chunks >= 2**32:
            raise FedsketchError(f"a sketch needs c below 2^31 and d / c below 2^32, not {self.describe()}")

    @property
    def chunks(self) -> int:
        return -(-self.size // self.columns)

    def describe(self) -> str:
        return f"d={self.size}, c={self.columns}, r={self.rows}"

    def row(self, row: int) -> "RotatedHash":
        """One of the rows, as a hash of its own."""
        return RotatedHash(self.size, self.columns, 1, (self.key + row * GOLDEN) & _LOW64)

    def locate(self, row: int, index: Tensor) -> tuple[Tensor, Tensor]:
        """The bucket and the sign (1 or -1) of each coordinate in `index`. This defines the hash."""
        key = derive(self.key, row)
        chunk = index // self.columns
        offset = _mix(chunk + (key & _LOW32)) * self.columns >> 32
        bucket = (index + offset) % self.columns
        # One word holds a bucket's signs for 32 consecutive chunks.
        word = _mix(bucket ^ _mix((chunk >> 5) + (key >> 32)))
        return bucket, 1 - 2 * (word >> (chunk & 31) & 1)

    def locate_all(self, row: int, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.locate(row, torch.arange(self.size, device=device))
