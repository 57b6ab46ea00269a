"""Holds torch to kernels that treat every example of a pass alike."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.dispatch import KernelMode

aten = torch.ops.aten
_LINE = 16  # float32 values in a cache line
_GRAINS = (16384, 32768)  # the least values for which torch's elementwise kernels start another thread
# These round once or not at all, or send their last values through the vector code too.
_EVEN = {
    "_to_copy", "abs", "add", "clamp", "clamp_min", "clone", "copy", "div", "exp", "fill", "log", "masked_fill", "mul",
    "nan_to_num", "native_dropout", "native_dropout_backward", "neg", "ones_like", "relu", "sub", "tanh",
    "threshold_backward", "where", "zeros_like",
}  # fmt: skip
_BY_ROWS = ("softmax", "norm", "conv", "mm", "attention", "pool", "nll_loss", "rnn")  # words in other kernels' names


def leaves_a_tail(name: str, scaled: bool, inputs: list[Tensor], result: Tensor, examples: int) -> bool:
    """Whether an elementwise CPU kernel may compute some examples' values by its scalar loop, and others' by vectors.

    The two often agree, and a tail may be a single value, so comparing results would be likely to miss it.
    A `scaled` sum is a product too.
    """
    alike = [x.shape == result.shape for x in inputs if x.numel() > 1]
    if not (result.is_cpu and result.is_floating_point() and any(alike)):
        return False
    if (name.rstrip("_") in _EVEN and not scaled) or any(word in name for word in _BY_ROWS):
        return False
    flat = all(alike) and all(x.stride() == result.stride() for x in inputs if x.numel() > 1)
    threads = {min(torch.get_num_threads(), -(-result.numel() // grain)) for grain in _GRAINS}
    return any(result.numel() % (2 * _LINE * count) or (not flat and examples % count) for count in threads if count)


def _in_whole_lines(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % _LINE, 0, -x.shape[-2] % _LINE)).contiguous()


class _AlignedProducts(KernelMode):
    """MKL adds up a row in an order that depends on its address, so this pads every row to whole cache lines."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, kind = kwargs or {}, func.overloadpacket
        plain = kind in (aten.mm, aten.bmm) or (kind is aten.addmm and not kwargs)
        if not plain or not all(isinstance(x, Tensor) for x in args):
            return func(*args, **kwargs)
        *shift, left, right = args
        product = (_in_whole_lines(left) @ _in_whole_lines(right))[..., : left.shape[-2], : right.shape[-1]]
        if "out" in kwargs:
            return kwargs["out"].copy_(product)
        return product.contiguous().add_(shift[0]) if shift else product.contiguous()


@dataclass(frozen=True)
class Kernels:
    threads: int
    aligned: bool = False

    @staticmethod
    def choices(device: torch.device) -> list["Kernels"]:
        """The fastest first. Threads may split a batch inside an example, which leaves its end to a scalar loop."""
        most = torch.get_num_threads()
        fewer = [1 << n for n in reversed(range((most - 1).bit_length()))] if device.type == "cpu" else []
        return [Kernels(threads, aligned) for threads in (most, *fewer) for aligned in (False, True)]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Besides, cuDNN may not choose its kernels by timing them, nor any that add in a changing order."""
        cudnn, threads = torch.backends.cudnn, torch.get_num_threads()
        before, (cudnn.benchmark, cudnn.deterministic) = (cudnn.benchmark, cudnn.deterministic), (False, True)
        if self.threads != threads:
            torch.set_num_threads(self.threads)
        try:
            yield
        finally:
            cudnn.benchmark, cudnn.deterministic = before
            if self.threads != threads:
                torch.set_num_threads(threads)

    def products(self) -> contextlib.AbstractContextManager:
        """A context for the part of a pass that can magnify rounding."""
        return _AlignedProducts() if self.aligned else contextlib.nullcontext()
