"""Launches the clipper's Triton kernels. Nothing here waits for the device once a shape has been seen."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fedsketch.kernels import RotatedHash, derive
from fedsketch.kernels.fused import gpu_source, reference
from fedsketch.kernels.fused.geometry import Geometry, grid_offsets
from fedsketch.kernels.fused.reference import Tables

unfolded = reference.unfolded


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **constants: Any) -> None:
    if all(grid):
        with torch.cuda.device_of(first):
            kernel[grid](first, *args, **constants)


def _key_halves(hash: RotatedHash | None) -> tuple[int, int]:
    """As signed 32-bit values, so that Triton gives them one type whatever the key."""
    key = 0 if hash is None else derive(hash.key, 0)
    return (key + 2**31) % 2**32 - 2**31, ((key >> 32) + 2**31) % 2**32 - 2**31


def _tile(size: int, most: int) -> int:
    return min(most, max(16, next_power_of_2(size)))


def _products(
    left: Tensor,
    hash: RotatedHash | None,
    right: Tensor,
    width: int,
    strides: tuple[int, ...],
    groups: int,
    *offsets: Tensor,
) -> Tables:
    """`left` is (rows, groups x channels, positions), and `strides` are those of `right` in the kernel's order."""
    rows, channels, positions = len(left), left.shape[1] // groups, left.shape[2]
    height = channels if hash is None else hash.columns
    p, q = _tile(height, 64), _tile(width, 128)
    out = left.new_empty(rows, groups * height * width, dtype=torch.float32)
    squares = out.new_empty(rows, groups * cdiv(height, p) * cdiv(width, q))
    _launch(
        gpu_source.products, (squares.numel(),), left, right, *(offsets or (None, None)), out, squares,
        positions, channels, height, width, groups, *left.stride(), *strides, *_key_halves(hash),
        CHUNKS=0 if hash is None else hash.chunks, WINDOWS=bool(offsets), P=p, Q=q, T=_tile(positions, 32),
        # Three TF32 products give float32's accuracy. The norm is that of the result either way.
        PRECISION="tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3",
    )  # fmt: skip
    return out, squares.sum(1)


def outer_products(left: Tensor, hash: RotatedHash | None, right: Tensor) -> Tables:
    if hash is None:  # with nothing to fuse, cuBLAS is the better product
        return reference.outer_products(left, hash, right)
    return _products(left.mT, hash, right, right.shape[2], (right.stride(0), 0, *right.stride()[1:]), 1)


@functools.lru_cache(maxsize=1024)
def _window_offsets(geometry: Geometry, channels: int, strides: tuple[int, ...], device: torch.device) -> list[Tensor]:
    """Where each window starts, and where each (channel, tap) lies from there."""

    def steps(counts: tuple[int, ...], gaps: tuple[int, ...]) -> list[range]:
        return [range(0, n * gap * s, gap * s) for n, gap, s in zip(counts, gaps, strides[-len(counts) :], strict=True)]

    taps = steps((channels, *geometry.kernel), (1, *geometry.dilation))
    return [grid_offsets(axes).to(device) for axes in (steps(geometry.positions, geometry.stride), taps)]


def window_products(left: Tensor, hash: RotatedHash | None, image: Tensor, geometry: Geometry) -> Tables:
    image, channels = geometry.padded(image), image.shape[1] // geometry.groups
    image = image.contiguous() if 0 in image.stride() else image
    offsets = _window_offsets(geometry, channels, image.stride()[1:], image.device)
    strides = (image.stride(0), channels * image.stride(1), 0, 0)
    width = channels * math.prod(geometry.kernel)
    return _products(left.flatten(2), hash, image, width, strides, geometry.groups, *offsets)


def affine_gradients(x: Tensor, gradient: Tensor, mean: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    rows, positions, channels = x.shape
    scale, shift = x.new_empty(2, rows, channels, dtype=torch.float32)
    t = _tile(positions, 32 if x.stride(2) == 1 else 256)  # the long side of a tile runs along memory
    c = 2048 // t
    _launch(
        gpu_source.affine_gradients, (rows * cdiv(channels, c),), x, gradient, mean.contiguous(), rstd.contiguous(),
        scale, shift, positions, channels, channels // mean.shape[2], *x.stride(), *gradient.stride(),
        BY_POSITION=mean.shape[1] > 1, T=t, C=c,
    )  # fmt: skip
    return scale, shift


def scatter_rows(ids: Tensor, hash: RotatedHash | None, rows: Tensor, height: int) -> Tensor:
    # The kernel adds in any order. A strict node, like any user, asks for a fixed one by one of these.
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return reference.scatter_rows(ids, hash, rows, height)
    width = rows.shape[2]
    out, q = rows.new_zeros(len(ids), height * width, dtype=torch.float32), _tile(width, 128)
    _launch(
        gpu_source.scatter_rows, (cdiv(ids.numel(), 16), cdiv(width, q)), ids.contiguous(), rows.contiguous(), out,
        ids.numel(), ids.shape[1], height, width, *_key_halves(hash), HASHED=hash is not None, T=16, Q=q,
    )  # fmt: skip
    return out


def add_scaled(total: Tensor, values: Tensor, scale: Tensor) -> None:
    (rows, cells), values = values.shape, values.contiguous()
    _launch(
        gpu_source.add_scaled, (cdiv(cells, 128),), total, values, scale.contiguous(), rows, cells, cells, N=16, C=128
    )
