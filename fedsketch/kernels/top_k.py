"""Exact top-k of the median estimates, without storing them all.

A sample of the estimates sets a bar a little under the k-th largest, and one pass collects what clears
it. The sample decides only how long this takes, never the result.
"""

import math

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.kernels.dispatch import as_table, backend
from fedsketch.kernels.hashing import RotatedHash

_SAMPLED_HITS = 128  # how many of the top k the sample is expected to hold
_LARGEST_SAMPLE = 1 << 18
_SMALL = 4096  # up to this size, every estimate is computed
_SCAN = 1 << 18


def largest(values: Tensor, k: int) -> Tensor:
    """The ascending positions of the k largest magnitudes. The lower position wins a tie, on every device."""
    _check_k(k, len(values))
    if k == 0:
        return values.new_empty(0, dtype=torch.int64)
    size = values.detach().abs().to(torch.promote_types(values.dtype, torch.float32))
    if size.max().isnan():
        raise FedsketchError("the vector holds NaN, so it has no top k")
    stride = _stride(len(size), k)
    if len(size) > max(_SCAN, 8 * k):
        sample = size[_sample(len(size), stride, size.device)]
        bar = backend(size.device.type).kth_largest(sample, min(_rank(k, stride), len(sample)))
        index = (size > bar).nonzero()[:, 0]
        if len(index) >= k:
            return index[_select(size[index], k)]
    return _select(size, k)


def _select(size: Tensor, k: int) -> Tensor:
    least = backend(size.device.type).kth_largest(size, k)
    keep, tied = size > least, (size == least).nonzero()[:, 0]
    keep[tied[: k - int(keep.count_nonzero())]] = True
    return keep.nonzero()[:, 0]


def _check_k(k: int, size: int) -> None:
    if not 0 <= k <= size:
        raise FedsketchError(f"k must be between 0 and d={size}, not {k}")


def require_finite(table: Tensor) -> None:
    """A median would pass over a bad cell, so every decoder asks first."""
    if not torch.stack(table.aminmax()).isfinite().all():
        raise FedsketchError("the sketch holds NaN or infinity, so nothing can be estimated from it")


def at_least(table: Tensor, hash: RotatedHash, threshold: float) -> tuple[Tensor, Tensor]:
    """The ascending indices and the values of the nonzero median estimates of magnitude `threshold` or more."""
    table = as_table(table, hash)
    require_finite(table)
    bar = torch.tensor(threshold, dtype=table.dtype)
    if float(bar) >= threshold:  # the kernels keep what is strictly above the bar
        bar = bar.nextafter(torch.zeros_like(bar))
    return backend(table.device.type).above(table, hash, float(bar), min(hash.size, _SCAN))


def top_k(table: Tensor, hash: RotatedHash, k: int) -> tuple[Tensor, Tensor]:
    """The ascending indices and the values of the k median estimates of largest magnitude."""
    _check_k(k, hash.size)
    table = as_table(table, hash)
    require_finite(table)
    if k == 0:
        return table.new_empty(0, dtype=torch.int64), table.new_empty(0)
    if hash.size <= max(_SMALL, 4 * k):
        index = torch.arange(hash.size, device=table.device)
        value = backend(table.device.type).medians(table, hash, index)
    else:
        index, value = _candidates(table, hash, k)
    best = _select(value.abs(), k)
    return index[best], value[best]


def _stride(size: int, k: int) -> int:
    return max(32, k // _SAMPLED_HITS, size // _LARGEST_SAMPLE)


def _rank(k: int, stride: int) -> int:
    """A rank in the sample whose value is all but surely under the k-th largest of the whole."""
    return math.ceil(k / stride + 4.5 * math.sqrt(k / stride) + 4)


def _sample(size: int, stride: int, device: torch.device) -> Tensor:
    """One coordinate from each run of `stride`. The jitter keeps periodic vectors from fooling it."""
    starts = torch.arange(0, size - stride + 1, stride, device=device)
    return starts + torch.randint(stride, starts.shape, device=device, generator=torch.Generator(device))


def _candidates(table: Tensor, hash: RotatedHash, k: int) -> tuple[Tensor, Tensor]:
    """At least k estimates, in index order, among which are the top k."""
    kernels = backend(table.device.type)
    stride = _stride(hash.size, k)
    sample = kernels.medians(table, hash, _sample(hash.size, stride, table.device)).abs()
    rank = _rank(k, stride)
    while True:
        bar = kernels.kth_largest(sample, rank) if rank <= len(sample) else 0.0
        index, value = kernels.above(table, hash, bar, 2 * rank * stride)
        if len(index) >= k:
            return index, value
        tied = _first_ties(table, hash, bar, k - len(index))
        if len(index) + len(tied) >= k:
            index = torch.cat([index, tied]).sort().values
            return index, kernels.medians(table, hash, index)
        rank *= 4


def _first_ties(table: Tensor, hash: RotatedHash, bar: float, wanted: int) -> Tensor:
    """The first `wanted` coordinates whose estimate is exactly at the bar, or all that there are."""
    ties = []
    for start in range(0, hash.size, _SCAN):
        index = torch.arange(start, min(start + _SCAN, hash.size), device=table.device)
        ties.append(index[backend(table.device.type).medians(table, hash, index).abs() == bar][:wanted])
        wanted -= len(ties[-1])
        if wanted == 0:
            break
    return torch.cat(ties)
