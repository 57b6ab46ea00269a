"""Gaussian noise from a ChaCha20 key, the same on every device. docs/noise.md defines the stream."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.kernels.device_faults import is_capturing
from fedsketch.kernels.noise_stream import SPAN

_FUSED = (torch.float32, torch.float64)


@functools.cache
def _backend(device_type: str) -> Any:
    """What has an `add(out, table, deviation, key, first)` for this type of device."""
    if device_type == "cuda":
        return importlib.import_module("fedsketch.kernels.on_gpu").noise
    return importlib.import_module(f"fedsketch.kernels.noise_{'cpu' if device_type == 'cpu' else 'copied'}")


def noised(table: Tensor, deviation: float, key: bytes) -> Tensor:
    """A new tensor: `table` plus `deviation` times the key's Gaussians, summed in float64 and rounded once."""
    if is_capturing(table.device):
        raise FedsketchError("noise cannot be captured in a CUDA graph: every replay would add the same noise")
    flat = table.detach().contiguous().view(-1)
    out = torch.empty_like(flat)
    if table.dtype in _FUSED:
        _backend(table.device.type).add(out, flat, deviation, key, 0)
        return out.view(table.shape)
    device = table.device if table.is_cuda else torch.device("cpu")  # other devices may have no float64
    for first in range(0, len(flat), SPAN):
        wide = flat[first : first + SPAN].to(device).double()
        _backend(device.type).add(wide, wide, deviation, key, first)
        out[first : first + SPAN] = _rounded(wide, table.dtype)
    return out.view(table.shape)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Torch goes to 16 bits by way of float32, which would round twice."""
    kind = torch.finfo(dtype)
    step = torch.ldexp(torch.full_like(x, kind.eps / 2), x.frexp().exponent).clamp_(min=kind.tiny * kind.eps)
    return x.div_(step).round_().mul_(step).to(dtype)
