"""How a client's sketch travels where there is no secure sum."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fedsketch.privacy.mechanisms.exchange import Limits, PlainSum, Tensors
from fedsketch.sketch.quantising import dequantise, quantise

ROUNDING_MARGIN = 1.05  # the variance that rounding adds is known only so well


class Encoding:
    """Values in `bits` bits, rounded to the nearest step. Below 32 bits, that is sound only after the noise."""

    at_once = 1  # how many clients' sketches are worth encoding together

    def __init__(self, bits: int) -> None:
        self.bits = bits

    def encode(self, sketch: Tensor, client: int | None) -> Tensors:
        """The upload. With no `client` it only serves as an example, and leaves no trace."""
        return quantise({"table": sketch}, self.bits)

    def encode_each(self, sketches: Sequence[Tensor], clients: Sequence[int | None]) -> list[Tensors]:
        return list(map(self.encode, sketches, clients))

    def decode(self, upload: Tensors) -> Tensors:
        """The upload in a form that adds up over the clients."""
        return dequantise(upload)

    def summing(self, cohort: Sequence[int], example: Tensors, limits: Limits, decoded: Tensors) -> PlainSum:
        """The exchange that sums a cohort's uploads."""
        return PlainSum("upload", cohort, example, self.decode, limits, decoded=decoded)

    def limits(self, parts: Tensors, norm: float) -> dict[str, float]:
        """The largest norm of each part of a decoded upload, if the sketch's is `norm`."""
        return dict.fromkeys(parts, self.rounded(norm))

    def rounded(self, norm: float) -> float:
        """Each of a block's 256 values errs by half a step of the block's largest, and none more than doubles."""
        return norm * min(2, 1 + 8 / (2 ** (self.bits - 1) - 1))

    def variance(self, noise: float, present: int) -> float:
        """What it adds to the variance of a cell of the sum, whose noise has variance `noise`."""
        return noise * _rounding_share(self.bits) if self.bits < 32 else 0.0


@functools.cache
def _rounding_share(bits: int) -> float:
    """The share by which rounding raises the variance of Gaussian noise."""
    noise = torch.randn(2**20, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    rounded = dequantise(quantise({"noise": noise}, bits))["noise"]
    return max(0.0, float(rounded.double().square().sum() / noise.double().square().sum()) - 1)


def split(values: Tensor, cells: int) -> Tensors:
    """A sum's sketch, and its count if it has one."""
    return {"table": values[:cells], "count": values[cells:]} if len(values) > cells else {"table": values}


def joined(parts: Tensors) -> Tensor:
    """The inverse of `split`."""
    return torch.cat([parts[name] for name in ("table", "count") if name in parts])
