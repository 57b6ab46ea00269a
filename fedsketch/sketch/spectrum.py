"""A second moment along one axis of a parameter, and the random bases that it aims. Part of the wire format.

Eigenvectors turn freely where eigenvalues are close, so no result here depends on them one by one. Each is a smooth
function of the whole matrix, applied to seeded random vectors, and so moves little when the matrix is rounded.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsketch.kernels.hashing import GOLDEN, MIX64

_SHARPNESS = 2.0  # a direction's weight in a basis grows with this power of its eigenvalue
_MOST_WEIGHT = 30.0  # over that of the last direction for which the basis has room
_DAMPING = 0.05  # of an inverse root, so that it stays smooth where random vectors happen to be alike


def seeded(key: int, *shape: int) -> Tensor:
    """Uniform values of mean 0 and variance 1, the same on every machine. Value n is from `derive(key, n)`."""
    x = np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(GOLDEN) + np.uint64(key % 2**64)
    for shift, factor in zip((30, 27), MIX64, strict=True):
        x ^= x >> shift
        x *= np.uint64(factor)
    return torch.from_numpy((x >> 40).astype(np.int32)).float().sub_(2**23).mul_(3**0.5 / 2**23).view(shape)


def inverse_root(matrix: Tensor, damping: float) -> Tensor:
    """(matrix + damping)^(-1/2), of a symmetric matrix with no negative eigenvalue."""
    values, vectors = torch.linalg.eigh(matrix.double())
    return vectors * (values.clamp(min=0) + damping).rsqrt() @ vectors.T


@dataclass(frozen=True, eq=False)
class Spectrum:
    """A symmetric matrix that has `values` along the columns of `vectors`, and `rest` in every other direction."""

    vectors: Tensor
    values: Tensor  # float64, falling, and none below `rest`
    rest: float

    @classmethod
    def from_products(cls, tried: Tensor, products: Tensor, trace: float, ridge: float) -> "Spectrum":
        """Nyström's approximation of C + ridge, from C's trace and its `products` with orthonormal columns."""
        tried, products = tried.double(), products.double()
        factor = products @ inverse_root(tried.T @ products, ridge / 100)
        values, turn = (x.flip(-1) for x in torch.linalg.eigh(factor.T @ factor))
        values = values.clamp(min=0)
        rest = max(trace - float(values.sum()), 0) / len(tried) + ridge
        return cls((factor @ (turn * values.clamp(min=1e-9 * rest).rsqrt())).float(), values + rest, rest)

    def eigenvalues(self, count: int) -> Tensor:
        """The largest."""
        return torch.cat([self.values[:count], self.values.new_full((max(count - len(self.values), 0),), self.rest)])

    def basis(self, side: int, key: int) -> Tensor:
        """`side` random directions, mostly among the largest, that the matrix makes uncorrelated and of variance 1."""
        size, vectors = len(self.vectors), self.vectors
        start = (seeded(key, size, side) if side < size else _MOST_WEIGHT * torch.eye(size)).to(vectors.device)
        values = torch.cat([self.values, self.values.new_tensor([self.rest])])
        weights = 1 / ((self.eigenvalues(side)[-1] / values) ** _SHARPNESS + 1 / _MOST_WEIGHT)
        along = (vectors.T @ start).double()
        squares, gains = weights.square(), weights * values.rsqrt()
        moment = along.T * (squares[:-1] - squares[-1]) @ along + squares[-1] * (start.T @ start)
        whiten = inverse_root(moment, _DAMPING)
        inside = (gains[:-1] - gains[-1])[:, None] * along @ whiten
        return (vectors @ inside.float()).addmm_(start, (gains[-1] * whiten).float())


class MadeUpSpectrum(Spectrum):
    """For checks. Its bases are dense, since a product with a diagonal one is the same in any order of adding."""

    def basis(self, side: int, key: int) -> Tensor:
        size = len(self.vectors)
        return seeded(key, size, side).div_(size**0.5).to(self.vectors.device)
