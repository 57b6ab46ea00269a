"""A count-sketch of a vector, with the names that users of csvec know."""

import torch
from torch import Tensor

from fedsketch import kernels


class CSVec:
    """An `r` by `c` count-sketch of vectors of length `d`. Sketches of one shape share their hash.

    `device` defaults to the GPU where there is one.
    """

    def __init__(self, d: int, c: int, r: int, *, device: torch.device | str | None = None) -> None:
        self.d, self.c, self.r = int(d), int(c), int(r)
        self._hash = kernels.RotatedHash(self.d, self.c, self.r, kernels.derive(0, 0))
        self.device = device if device is not None else "cuda" if torch.cuda.is_available() else "cpu"
        self.table = torch.zeros(self.r, self.c, device=self.device)

    def accumulateVec(self, vec: Tensor) -> None:
        """Adds the sketch of `vec` to `table`."""
        kernels.accumulate(self.table, vec, self._hash)

    def unSketch(self, k: int) -> Tensor:
        """A vector that holds the `k` median estimates of largest magnitude, and zero elsewhere."""
        index, value = kernels.top_k(self.table, self._hash, k)
        return value.new_zeros(self.d).index_copy_(0, index, value)
