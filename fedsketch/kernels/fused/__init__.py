"""The clipper's hot paths, each as a torch reference, and as a Numba or Triton kernel where that pays. Private.

Every backend has the functions of `reference`, which documents them.
"""

import functools
import importlib
from typing import Any

import torch

from fedsketch.kernels.fused import reference
from fedsketch.kernels.fused.geometry import Geometry

__all__ = ["Geometry", "backend"]


@functools.cache
def _for_device(device: torch.device) -> Any:
    if device.type == "cpu":
        return importlib.import_module("fedsketch.kernels.fused.cpu")
    if device.type != "cuda":
        return reference
    on_gpu = importlib.import_module("fedsketch.kernels.on_gpu")
    return on_gpu.clipper if on_gpu.suits_triton(device) else reference


def backend(x: torch.Tensor) -> Any:
    return reference if x.dtype == torch.float64 else _for_device(x.device)
