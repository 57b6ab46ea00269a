"""The clipper's CPU kernels. What BLAS already does well is left to the reference."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from fedsketch.kernels import RotatedHash
from fedsketch.kernels.cpu import use_torch_threads
from fedsketch.kernels.fused import reference
from fedsketch.kernels.fused.geometry import Geometry, grid_offsets
from fedsketch.kernels.fused.reference import Tables, add_scaled, folded, outer_products, scatter_rows

__all__ = ["add_scaled", "affine_gradients", "outer_products", "scatter_rows", "unfolded", "window_products"]

Array = Any
L: Any = np.uint64
_RUN = 2048  # positions multiplied at a time, so that the operands stay in cache
_FEW_CHANNELS, _MANY_POSITIONS = 64, 256  # where reading windows in place beats unfolding them
_MANY_GROUPS = 16  # where a depthwise convolution has channels enough to fill vectors
_UNFOLDED_AT_ONCE = 1 << 19  # values, so that they are still in cache for the product
_MOST_GATHERED = 1 << 16  # values for each image
_SUMS = {"reassoc", "contract"}  # sums may be vectorised, but NaN still spreads
_serial = njit(cache=True, nogil=True, error_model="numpy", fastmath=_SUMS)
_threaded = njit(cache=True, nogil=True, error_model="numpy", parallel=True)


@_threaded
def _gather(images: Array, sources: Array, out: Array) -> None:
    """out[n, i] = images[n, sources[i] - 1], or zero where sources[i] is."""
    for n in prange(len(out)):
        image = np.empty(images.shape[1] + 1, np.float32)
        image[0] = 0
        for i in range(images.shape[1]):
            image[i + 1] = images[n, i]
        for i in range(len(sources)):
            out[n, i] = image[sources[i]]


@functools.lru_cache(maxsize=64)
def _sources(geometry: Geometry, shape: torch.Size) -> Tensor:
    return geometry.unfolded(torch.arange(1, shape.numel() + 1, dtype=torch.int32).view(1, *shape))[0].contiguous()


def unfolded(image: Tensor, geometry: Geometry) -> Tensor:
    """A small image has no long runs to copy, so a list of where each value comes from is faster."""
    if math.prod(geometry.positions) * math.prod(geometry.kernel) * image.shape[1] > _MOST_GATHERED:
        return reference.unfolded(image, geometry)
    use_torch_threads()
    sources = _sources(geometry, image.shape[1:])
    out = torch.empty(len(image), *sources.shape, dtype=torch.float32)
    _gather(
        image.float().flatten(1).contiguous().numpy(), sources.numpy().view(np.uint32).ravel(), out.flatten(1).numpy()
    )
    return out


@_serial
def _dots(left: Array, image: Array, offsets: Array, length: int, out: Array) -> None:
    """out[p, q] = left[p, :length] . image[offsets[q]:], three by four at a time, which fills AVX2's registers."""
    height, width = out.shape
    out[:] = 0
    sums = np.empty((3, 4), np.float32)
    for start in range(0, length, _RUN):
        for q in range(0, width, 4):
            a, b = image[start + offsets[q] :], image[start + offsets[min(q + 1, width - 1)] :]
            c, d = image[start + offsets[min(q + 2, width - 1)] :], image[start + offsets[min(q + 3, width - 1)] :]
            for p in range(0, height, 3):
                x, y = left[p, start : min(start + _RUN, length)], left[min(p + 1, height - 1), start:]
                z = left[min(p + 2, height - 1), start:]
                xa = xb = xc = xd = ya = yb = yc = yd = za = zb = zc = zd = np.float32(0)
                for t in range(L(len(x))):
                    xa, xb, xc, xd = xa + x[t] * a[t], xb + x[t] * b[t], xc + x[t] * c[t], xd + x[t] * d[t]
                    ya, yb, yc, yd = ya + y[t] * a[t], yb + y[t] * b[t], yc + y[t] * c[t], yd + y[t] * d[t]
                    za, zb, zc, zd = za + z[t] * a[t], zb + z[t] * b[t], zc + z[t] * c[t], zd + z[t] * d[t]
                sums[0, 0], sums[0, 1], sums[0, 2], sums[0, 3] = xa, xb, xc, xd
                sums[1, 0], sums[1, 1], sums[1, 2], sums[1, 3] = ya, yb, yc, yd
                sums[2, 0], sums[2, 1], sums[2, 2], sums[2, 3] = za, zb, zc, zd
                for i in range(min(3, height - p)):
                    for j in range(min(4, width - q)):
                        out[p + i, q + j] += sums[i, j]


@_threaded
def _shifted_dots(left: Array, image: Array, offsets: Array, length: int, out: Array) -> None:
    for n in prange(len(out)):
        _dots(left[n], image[n], offsets, length, out[n])


@functools.lru_cache(maxsize=256)
def _phases(geometry: Geometry, channels: int) -> tuple[list[int], np.ndarray]:
    """The size of each of a stride's phases, and where each (channel, tap) starts once they are laid end to end."""
    sizes = [-(-extent // step) for extent, step in zip(geometry.extents, geometry.stride, strict=True)]
    steps = [[i * math.prod(geometry.stride) * math.prod(sizes) for i in range(channels)]]
    for axis, (taps, gap, step) in enumerate(zip(geometry.kernel, geometry.dilation, geometry.stride, strict=True)):
        phase, place = math.prod(geometry.stride[axis + 1 :]) * math.prod(sizes), math.prod(sizes[axis + 1 :])
        steps.append([k * gap % step * phase + k * gap // step * place for k in range(taps)])
    return sizes, grid_offsets(steps).numpy()


def window_products(left: Tensor, hash: RotatedHash | None, image: Tensor, geometry: Geometry) -> Tables:
    left, count = folded(left.unflatten(1, (geometry.groups, -1)), hash, 2), math.prod(geometry.positions)
    if left.shape[2] == 1 and image.shape[1] == geometry.groups >= _MANY_GROUPS:
        return _depthwise_products(left[:, :, 0], image, geometry), None
    if left.shape[2] <= _FEW_CHANNELS and count >= _MANY_POSITIONS and math.prod(geometry.kernel) > 1:
        return _products_in_place(left, image, geometry), None
    width = image.shape[1] * math.prod(geometry.kernel)
    out = left.new_empty(*left.shape[:3], width // geometry.groups)
    step = max(torch.get_num_threads(), _UNFOLDED_AT_ONCE // (count * width))
    for some in zip(left.flatten(3).split(step), image.split(step), out.split(step), strict=True):
        torch.matmul(some[0], unfolded(some[1], geometry), out=some[2])
    return out.flatten(1), None


def _products_in_place(left: Tensor, image: Tensor, geometry: Geometry) -> Tensor:
    """With few output channels, unfolding costs more than the product, so each tap is read where it lies.

    The input is split into the phases of its stride and `left` is padded to their size. A tap is then
    a fixed offset, and an entry of the table one long dot product.
    """
    groups, height, rank = geometry.groups, left.shape[2], len(geometry.kernel)
    use_torch_threads()
    rows, channels = len(left) * groups, image.shape[1] // groups
    sizes, offsets = _phases(geometry, channels)
    split = [n for pair in zip(sizes, geometry.stride, strict=True) for n in pair]
    image = geometry.padded(image.float(), [n * step for n, step in zip(sizes, geometry.stride, strict=True)])
    image = image.reshape(rows, channels, *split).permute(0, 1, *range(3, 2 + 2 * rank, 2), *range(2, 2 + 2 * rank, 2))
    spread = left.new_zeros(len(left), groups, height, geometry.positions[0], *sizes[1:], dtype=torch.float32)
    corner = spread.as_strided((*spread.shape[:3], *geometry.positions), spread.stride())
    corner.copy_(left)
    length = 1 + sum((n - 1) * step for n, step in zip(geometry.positions, spread.stride()[3:], strict=True))
    out = spread.new_empty(rows, height, len(offsets))
    flat = image.reshape(rows, -1).contiguous()
    _shifted_dots(spread.view(rows, height, -1).numpy(), flat.numpy(), offsets, length, out.numpy())
    return out.view(len(left), -1)


@_serial
def _channel_dots(left: Array, image: Array, corners: Array, taps: Array, out: Array) -> None:
    """out[k, c] = the sum over p of left[p, c] * image[corners[p] + taps[k], c], four positions at a time."""
    out[:] = 0
    whole = len(corners) // 4 * 4
    for p in range(0, whole, 4):
        w, x, y, z = left[p], left[p + 1], left[p + 2], left[p + 3]
        for k in range(len(taps)):
            a, b = image[corners[p] + taps[k]], image[corners[p + 1] + taps[k]]
            c, d, sums = image[corners[p + 2] + taps[k]], image[corners[p + 3] + taps[k]], out[k]
            for i in range(L(len(sums))):
                sums[i] += w[i] * a[i] + x[i] * b[i] + y[i] * c[i] + z[i] * d[i]
    for p in range(whole, len(corners)):
        for k in range(len(taps)):
            w, a, sums = left[p], image[corners[p] + taps[k]], out[k]
            for i in range(L(len(sums))):
                sums[i] += w[i] * a[i]


@_threaded
def _depthwise_dots(left: Array, image: Array, corners: Array, taps: Array, out: Array) -> None:
    for n in prange(len(out)):
        _channel_dots(left[n], image[n], corners, taps, out[n])


@functools.lru_cache(maxsize=64)
def _corners_and_taps(geometry: Geometry) -> list[np.ndarray]:
    """Where each window starts in the padded image, and where each tap lies in a window."""
    steps = [math.prod(geometry.extents[axis + 1 :]) for axis in range(len(geometry.kernel))]
    return [
        grid_offsets([range(0, n * gap * step, gap * step) for n, gap, step in zip(*each, steps, strict=True)]).numpy()
        for each in ((geometry.positions, geometry.stride), (geometry.kernel, geometry.dilation))
    ]


def _depthwise_products(left: Tensor, image: Tensor, geometry: Geometry) -> Tensor:
    """Each channel meets only itself, so there is no matrix product. Vectors run across the channels instead."""
    use_torch_threads()
    corners, taps = _corners_and_taps(geometry)
    left, image = (x.float().movedim(1, -1).contiguous().flatten(1, -2) for x in (left, geometry.padded(image)))
    out = left.new_empty(len(left), len(taps), geometry.groups)
    _depthwise_dots(left.numpy(), image.numpy(), corners, taps, out.numpy())
    return out.mT.flatten(1)


@_serial
def _sums_down(x: Array, g: Array, mean: Array, rstd: Array, scale: Array, shift: Array) -> None:
    """One row, channels last. The statistics are for each position, or for each channel."""
    scale[:] = 0
    shift[:] = 0
    for t in range(len(x)):
        if mean.shape[1] == 1:
            centre, spread = mean[t % len(mean), 0], rstd[t % len(mean), 0]
            for c in range(len(scale)):
                scale[c] += (x[t, c] - centre) * spread * g[t, c]
                shift[c] += g[t, c]
        else:
            for c in range(len(scale)):
                scale[c] += (x[t, c] - mean[0, c]) * rstd[0, c] * g[t, c]
                shift[c] += g[t, c]


@_serial
def _sums_along(x: Array, g: Array, mean: Array, rstd: Array, scale: Array, shift: Array) -> None:
    """One row, positions last, with statistics for each channel."""
    for c in range(len(x)):
        weighted = plain = np.float32(0)
        centre = mean[0, c]
        for t in range(x.shape[1]):
            weighted += (x[c, t] - centre) * g[c, t]
            plain += g[c, t]
        scale[c], shift[c] = weighted * rstd[0, c], plain


@_threaded
def _affine_sums(x: Array, g: Array, mean: Array, rstd: Array, scale: Array, shift: Array, along: bool) -> None:
    for n in prange(len(x)):
        if along:
            _sums_along(x[n], g[n], mean[n], rstd[n], scale[n], shift[n])
        else:
            _sums_down(x[n], g[n], mean[n], rstd[n], scale[n], shift[n])


def affine_gradients(x: Tensor, gradient: Tensor, mean: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    use_torch_threads()
    rows, _, channels = x.shape
    by_channel = mean.shape[1] == 1
    along = by_channel and x.stride(2) != 1
    if by_channel:
        mean, rstd = (t[..., None].expand(-1, -1, -1, channels // t.shape[2]).flatten(2) for t in (mean, rstd))
    if along:
        x, gradient = x.mT, gradient.mT
    scale, shift = torch.empty(2, rows, channels, dtype=torch.float32)
    _affine_sums(*(t.float().contiguous().numpy() for t in (x, gradient, mean, rstd, scale, shift)), along)
    return scale, shift
