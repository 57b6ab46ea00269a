"""The clipper's kernels in plain torch. Results are float32, or float64 for float64 input.

A function that forms tables returns them as (rows, cells), with their squared norms if it has them anyway.
"""

import torch
from torch import Tensor

from fedsketch.kernels import RotatedHash, fold
from fedsketch.kernels.fused.geometry import Geometry
from fedsketch.kernels.reference import add_at, wide

Tables = tuple[Tensor, Tensor | None]


def folded(x: Tensor, hash: RotatedHash | None, dim: int) -> Tensor:
    return wide(x) if hash is None else fold(x, hash, dim)


def outer_products(left: Tensor, hash: RotatedHash | None, right: Tensor) -> Tables:
    """sum_t fold(left[n, t]) right[n, t]^T, for factors of shape (rows, positions, channels)."""
    return (folded(left, hash, 2).mT @ wide(right)).flatten(1), None


def unfolded(image: Tensor, geometry: Geometry) -> Tensor:
    """The windows, as (rows, groups, positions, a group's channels x kernel)."""
    return geometry.unfolded(wide(image))


def window_products(left: Tensor, hash: RotatedHash | None, image: Tensor, geometry: Geometry) -> Tables:
    """A convolution's weight gradient for each row, with `left`, its output gradient, folded within groups."""
    left = folded(left.flatten(2).unflatten(1, (geometry.groups, -1)), hash, 2)
    return (left @ unfolded(image, geometry)).flatten(1), None


def affine_gradients(x: Tensor, gradient: Tensor, mean: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    """A normalisation's gradients for its scale and its shift, as (rows, channels).

    `x` and `gradient` are (rows, positions, channels), with any strides. The statistics are
    (rows, positions, 1), or (rows, 1, groups) for groups of neighbouring channels.
    """
    x, gradient = (wide(t).unflatten(2, (mean.shape[2], -1)) for t in (x, gradient))
    return ((x - mean[..., None]) * rstd[..., None] * gradient).sum(1).flatten(1), gradient.sum(1).flatten(1)


def scatter_rows(ids: Tensor, hash: RotatedHash | None, rows: Tensor, height: int) -> Tensor:
    """Adds rows[n, t] to line ids[n, t], or to its signed bucket, of table n, which has `height` lines."""
    rows = wide(rows)
    if hash is not None:
        ids, signs = hash.locate(0, ids)
        rows = rows * signs[..., None]
    lines = ids + height * torch.arange(len(ids), device=ids.device)[:, None]
    tables = add_at(rows.new_zeros(len(ids) * height, rows.shape[2]), 0, lines.flatten(), rows.flatten(0, 1))
    return tables.view(len(ids), -1)


def add_scaled(total: Tensor, values: Tensor, scale: Tensor) -> None:
    """total += scale @ values, where a row with a scale of zero adds zero even if it holds NaN."""
    total.addmv_(cleaned(values, scale).T.to(total.dtype), scale)


def cleaned(x: Tensor, scale: Tensor) -> Tensor:
    """`x` with the rows whose scale is zero set to zero. Only on the CPU is it free to look first."""
    if x.device.type == "cpu" and scale.all():
        return x
    return x.masked_fill((scale == 0).view(-1, *[1] * (x.dim() - 1)), 0)
