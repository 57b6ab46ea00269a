"""CuPy compiles a kernel, and starts it on torch's device and current stream."""

import functools
from typing import Any

import torch

THREADS = 256  # in a block


@functools.cache
def _compiled(source: str, name: str, options: tuple[str, ...]) -> Any:
    import cupy

    return cupy.RawKernel(source, name, options=options)  # compiled for each device at its first launch there


def start(
    source: str, name: str, options: tuple[str, ...], grid: tuple[int, int], args: tuple, device: torch.device
) -> None:
    import cupy

    stream = torch.cuda.current_stream(device).cuda_stream
    with cupy.cuda.Device(device.index), cupy.cuda.ExternalStream(stream, device.index):
        _compiled(source, name, options)(grid, (THREADS,), args)
