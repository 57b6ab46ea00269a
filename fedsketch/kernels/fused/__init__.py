"""The clipper's hot paths, each as a torch reference, and as a Numba or Triton kernel where that pays. Private.

Every backend has the functions of `reference`, which documents them.
"""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch

from fedsketch.kernels.fused import reference
from fedsketch.kernels.fused.geometry import Geometry

__all__ = ["Geometry", "backend"]


@functools.cache
def _for_device(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return importlib.import_module("fedsketch.kernels.fused.cpu")
    # Triton comes with torch's CUDA builds on Linux, and needs Ampere's tensor cores for float32.
    if (
        device.type == "cuda"
        and importlib.util.find_spec("triton")
        and torch.cuda.get_device_capability(device)[0] >= 8
    ):
        return importlib.import_module("fedsketch.kernels.fused.gpu")
    return reference


def backend(x: torch.Tensor) -> ModuleType:
    return reference if x.dtype == torch.float64 else _for_device(x.device)
