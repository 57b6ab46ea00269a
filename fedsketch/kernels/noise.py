"""Gaussian noise from a ChaCha20 key, the same on every device. docs/noise.md defines the stream."""

import functools
import importlib.util
import warnings
from types import ModuleType

import torch
from torch import Tensor

from fedsketch.kernels import noise_cuda
from fedsketch.kernels.noise_stream import SPAN

_FUSED = (torch.float32, torch.float64)


@functools.cache
def _backend(device_type: str) -> ModuleType | None:
    """The module whose `add(out, table, deviation, key, first)` works on this type of device."""
    if device_type == "cpu":
        return importlib.import_module("fedsketch.kernels.noise_cpu")
    if device_type == "cuda":
        if importlib.util.find_spec("cupy") is not None:
            return noise_cuda
        warnings.warn("CuPy is not installed, so noise for CUDA tensors is made on the CPU", stacklevel=2)
    return None


def noised(table: Tensor, deviation: float, key: bytes) -> Tensor:
    """A new tensor: `table` plus `deviation` times the key's Gaussians, summed in float64 and rounded once."""
    flat, kernel = table.detach().contiguous().view(-1), _backend(table.device.type)
    out = torch.empty_like(flat)
    if kernel is not None and table.dtype in _FUSED:
        kernel.add(out, flat, deviation, key, 0)
        return out.view(table.shape)
    device = torch.device("cpu") if kernel is None else table.device
    kernel = _backend(device.type)
    assert kernel is not None
    for first in range(0, len(flat), SPAN):
        wide = flat[first : first + SPAN].to(device, copy=True).double()
        kernel.add(wide, wide, deviation, key, first)
        out[first : first + SPAN] = _rounded(wide, table.dtype)
    return out.view(table.shape)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in _FUSED:  # torch goes to 16 bits by way of float32, which would round twice
        kind = torch.finfo(dtype)
        step = torch.ldexp(torch.full_like(x, kind.eps / 2), x.frexp().exponent).clamp_(min=kind.tiny * kind.eps)
        x = x.div_(step).round_().mul_(step)
    return x.to(dtype)
