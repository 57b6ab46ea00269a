"""CuPy compiles a kernel, and starts it on torch's device and current stream."""

import functools
from typing import Any

import torch

THREADS = 256  # in a block


@functools.cache
def _compiled(source: str, name: str, options: tuple[str, ...]) -> Any:
    import cupy

    return cupy.RawKernel(source, name, options=options)  # compiled for each device at its first launch there


@functools.lru_cache(maxsize=64)
def _borrowed(stream: torch.cuda.Stream) -> Any:
    """Torch's stream as one of CuPy's, on CuPy's current device."""
    import cupy

    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates the other way
        return cupy.cuda.Stream.from_external(stream)
    return cupy.cuda.ExternalStream(stream.cuda_stream, stream.device.index)


def start(
    source: str, name: str, options: tuple[str, ...], grid: tuple[int, int], args: tuple, device: torch.device
) -> None:
    import cupy

    # On leaving, CuPy alone would open a context on the card that was current. Torch does not.
    with torch.cuda.device(device), cupy.cuda.Device(device.index), _borrowed(torch.cuda.current_stream(device)):
        _compiled(source, name, options)(grid, (THREADS,), args)
