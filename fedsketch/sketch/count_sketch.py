"""A table with the hash that fills it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch import kernels
from fedsketch.kernels import RotatedHash
from fedsketch.sketch.listed_hash import Hash

Sparse = tuple[Tensor, Tensor]  # ascending indices and their values


@dataclass(frozen=True, eq=False)
class CountSketch:
    """A rotated hash runs on the kernels, and a listed one, which must be on the table's device, in torch."""

    hash: Hash
    table: Tensor

    def add(self, vector: Tensor) -> None:
        if isinstance(self.hash, RotatedHash):
            kernels.accumulate(self.table, vector, self.hash)
        else:
            self.hash.accumulate(self.table, kernels.checked_on(self.table.device, vector, (self.hash.size,), "vector"))

    def medians(self, index: Tensor) -> Tensor:
        if isinstance(self.hash, RotatedHash):
            return kernels.medians(self.table, self.hash, index)
        return self.hash.medians(self.table, index)

    def top_k(self, k: int) -> Sparse:
        if isinstance(self.hash, RotatedHash):
            return kernels.top_k(self.table, self.hash, k)
        index, value = self.table.new_empty(0, dtype=torch.int64), self.table.new_empty(0)
        for more_index, more_value in self.hash.estimates(self.table):
            index, value = keep_largest((torch.cat([index, more_index]), torch.cat([value, more_value])), k)
        return index, value

    def at_least(self, threshold: float) -> Sparse:
        if isinstance(self.hash, RotatedHash):
            return kernels.at_least(self.table, self.hash, threshold)
        indices, values = [], []
        for index, value in self.hash.estimates(self.table):
            keep = (value.abs().double() >= threshold) & (value != 0)
            indices.append(index[keep])
            values.append(value[keep])
        return torch.cat(indices), torch.cat(values)

    def norm(self) -> float:
        """Each row's squared norm is an unbiased estimate of the vector's; this is the root of their median."""
        kernels.require_finite(self.table)
        return math.sqrt(kernels.median(torch.stack([row.double().square().sum() for row in self.table])))


def keep_largest(sparse: Sparse, k: int) -> Sparse:
    index, value = sparse
    best = kernels.largest(value, min(k, len(value)))
    return index[best], value[best]


def dense(sparse: Sparse, size: int) -> Tensor:
    index, value = sparse
    return kernels.zeros((size,), value.dtype, value.device).index_copy_(0, index, value)
