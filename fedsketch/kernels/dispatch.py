"""The device picks the kernel. Backends get contiguous, detached tensors of the right shape."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.kernels import reference
from fedsketch.kernels.hashing import RotatedHash

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@functools.cache
def backend(device_type: str) -> Any:
    """The kernels for a type of device, with the functions of `reference`."""
    if device_type == "cpu":
        return importlib.import_module("fedsketch.kernels.cpu")
    return importlib.import_module("fedsketch.kernels.on_gpu").sketch if device_type == "cuda" else reference


def _checked(x: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    if not isinstance(x, Tensor) or x.is_complex() or x.layout != torch.strided:
        kind = f"a {x.layout} tensor of {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
        raise FedsketchError(f"the sketch takes a dense, real tensor as its {what}, not {kind}")
    if x.shape != shape:
        raise FedsketchError(f"the sketch takes a {what} of shape {shape}, not {tuple(x.shape)}")
    return (x.detach() if x.dtype in _FLOATS else x.detach().float()).contiguous()


def checked_on(device: torch.device, x: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    """`x`, contiguous, detached and in floating point, if it suits a sketch on `device`."""
    if isinstance(x, Tensor) and x.device != device:
        raise FedsketchError(f"the sketch is on {device} but the {what} is on {x.device}")
    return _checked(x, shape, what)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.zeros`. On the CPU, NumPy gets pages that are zero already, and large ones where it can."""
    if device.type == "cpu" and dtype == torch.float32:
        return torch.from_numpy(np.zeros(shape, np.float32))
    return torch.zeros(shape, dtype=dtype, device=device)


def as_table(table: Tensor, hash: RotatedHash) -> Tensor:
    table = _checked(table, (hash.rows, hash.columns), "table")
    return table.to(torch.promote_types(table.dtype, torch.float32))


def sketch(vector: Tensor, hash: RotatedHash) -> Tensor:
    """The (rows, columns) count-sketch of a vector. Sums are float32, or float64 for float64 input."""
    table = vector.new_zeros(hash.rows, hash.columns, dtype=torch.promote_types(vector.dtype, torch.float32))
    accumulate(table, vector, hash)
    return table


def accumulate(table: Tensor, vector: Tensor, hash: RotatedHash) -> None:
    """Adds the sketch of a vector to a table, in place."""
    vector, cells = checked_on(table.device, vector, (hash.size,), "vector"), as_table(table, hash)
    if torch.float64 in (vector.dtype, cells.dtype):
        vector = vector.to(cells.dtype)
    backend(table.device.type).accumulate(cells, vector, hash)
    if cells.data_ptr() != table.data_ptr():
        table.copy_(cells)


def unsketch(table: Tensor, hash: RotatedHash) -> Tensor:
    """The linear, unbiased estimate of the vector: the mean of each coordinate's signed cells."""
    return backend(table.device.type).unsketch(as_table(table, hash), hash)


def medians(table: Tensor, hash: RotatedHash, index: Tensor) -> Tensor:
    """The median estimates of the coordinates in `index`, which lie between 0 and `hash.size`."""
    return backend(table.device.type).medians(as_table(table, hash), hash, index.contiguous())


def fold(x: Tensor, hash: RotatedHash, dim: int) -> Tensor:
    """A one-row count-sketch of axis `dim`, from `hash.size` channels to `hash.columns`."""
    return _along(backend(x.device.type).fold, x, hash, dim, hash.size)


def unfold(y: Tensor, hash: RotatedHash, dim: int) -> Tensor:
    """The transpose of `fold`."""
    y = y.to(torch.promote_types(y.dtype, torch.float32))
    return _along(backend(y.device.type).unfold, y, hash, dim, hash.columns)


def _along(kernel: Callable[..., Tensor], x: Tensor, hash: RotatedHash, dim: int, channels: int) -> Tensor:
    dim %= x.dim()
    if x.shape[dim] != channels:
        raise FedsketchError(f"the fold takes {channels} channels, not {x.shape[dim]}")
    if not x.is_contiguous():  # a permuted tensor, such as a channels-last image, needs no copy
        order = sorted(range(x.dim()), key=x.stride, reverse=True)
        folded = _along(kernel, x.permute(order).contiguous(), hash, order.index(dim), channels)
        return folded.permute([order.index(axis) for axis in range(x.dim())])
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    out = kernel(x.detach().view(math.prod(before), channels, math.prod(after)), hash)
    return out.view(*before, out.shape[1], *after)
