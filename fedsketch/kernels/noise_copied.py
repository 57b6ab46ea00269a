"""The CPU's noise, for a tensor on any device. It is the reference of the CUDA kernel."""

from torch import Tensor


def add(out: Tensor, table: Tensor, deviation: float, key: bytes, first: int) -> None:
    """`out = table + deviation * gaussians[first:]`, where `first` starts a span."""
    from fedsketch.kernels import noise_cpu  # Numba and the cipher, which a sketch alone does not need
    from fedsketch.kernels.noise_stream import SPAN

    for start in range(0, len(table), SPAN):
        cells = table[start : start + SPAN].to("cpu", copy=True)
        noise_cpu.add(cells, cells, deviation, key, first + start)
        out[start : start + SPAN].copy_(cells)
