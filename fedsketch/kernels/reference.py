"""Every kernel in plain torch: slow, readable, and what the fast ones are tested against."""

import torch
from torch import Tensor

from fedsketch.kernels.hashing import RotatedHash

NAME = "reference"
_BLOCK = 1 << 22


def wide(x: Tensor) -> Tensor:
    """Norms and sums are at least float32, whatever precision the model runs in."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def add_at(total: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """As `index_add_`, which on CUDA would add in an order that changes from one call to the next."""
    if not total.is_cuda:
        return total.index_add_(dim, index, values)
    total.movedim(dim, 0).index_put_((index,), values.movedim(dim, 0), accumulate=True)
    return total


def accumulate(table: Tensor, vector: Tensor, hash: RotatedHash) -> None:
    for row in range(hash.rows):
        table[row] += fold(vector.view(1, -1, 1), hash, row).flatten()


def unsketch(table: Tensor, hash: RotatedHash) -> Tensor:
    total = table.new_zeros(hash.size)
    for row in range(hash.rows):
        total += unfold(table[row].view(1, -1, 1), hash, row).flatten()
    return total / hash.rows


def fold(x: Tensor, hash: RotatedHash, row: int = 0) -> Tensor:
    bucket, sign = hash.locate_all(row, x.device)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return add_at(x.new_zeros(len(x), hash.columns, x.shape[2]), 1, bucket, x * sign[:, None])


def unfold(y: Tensor, hash: RotatedHash, row: int = 0) -> Tensor:
    bucket, sign = hash.locate_all(row, y.device)
    return y[:, bucket] * sign[:, None]


def medians(table: Tensor, hash: RotatedHash, index: Tensor) -> Tensor:
    places = (hash.locate(row, index) for row in range(hash.rows))
    return median(torch.stack([cells[b] * s for cells, (b, s) in zip(table, places, strict=True)]))


def median(x: Tensor) -> Tensor:
    """Along the first axis: the mean of the middle pair if its length is even, and NaN if any is NaN."""
    lower = x.median(0).values
    return lower if len(x) % 2 else 0.5 * lower - 0.5 * x.neg().median(0).values


def above(table: Tensor, hash: RotatedHash, bar: float, room: int) -> tuple[Tensor, Tensor]:
    indices, values = [], []
    for start in range(0, hash.size, _BLOCK):
        index = torch.arange(start, min(start + _BLOCK, hash.size), device=table.device)
        value = medians(table, hash, index)
        keep = value.abs() > bar
        indices.append(index[keep])
        values.append(value[keep])
    return torch.cat(indices), torch.cat(values)


def kth_largest(values: Tensor, k: int) -> float:
    return float(values.topk(k, sorted=False).values.min())
