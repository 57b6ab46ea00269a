"""Finds random draws that all the examples of a pass share, such as dropout on a weight.

One more example can move others into another pass. With a shared draw that would change their gradients together.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedsketch.clipping.batches import Batch, take
from fedsketch.clipping.dispatch import KernelMode, is_random, tensors_in
from fedsketch.clipping.parts import Unbatchable


class _Draws(KernelMode):
    def __init__(self) -> None:
        super().__init__()
        self._sizes: list[int] = []
        self._reached: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # a bit for each draw, by storage

    def _behind(self, tensors: list[Tensor]) -> int:
        draws = 0
        for x in tensors:
            draws |= self._reached.get(x.untyped_storage(), 0) if x.layout == torch.strided else 0
        return draws

    def values_behind(self, result: Tensor) -> int:
        """How many random values have had a say in `result`."""
        draws = self._behind([result])
        return sum(size for number, size in enumerate(self._sizes) if draws >> number & 1)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        draws, outputs = self._behind(tensors_in(args, kwargs)), tensors_in(result)
        if is_random(func, args, kwargs or {}):
            draws |= 1 << len(self._sizes)
            self._sizes.append(outputs[0].numel())
            if outputs[0].numel() == 1 and outputs[0].is_floating_point():
                outputs[0].fill_(0.5)  # so that a layer which is skipped at random is skipped in both trials or neither
        for x in outputs if draws else ():
            if x.layout == torch.strided:
                self._reached[x.untyped_storage()] = draws
        return result


def require_own_draws(losses: Callable[[Batch], Tensor], batch: Batch) -> None:
    """Two copies of the batch's first example must draw twice as many values as one."""
    counts = []
    for copies in (1, 2):
        with _Draws() as draws:
            counts.append(draws.values_behind(losses(take(batch, [0] * copies))))
    if counts[1] != 2 * counts[0]:
        raise Unbatchable("the examples of a batch share random draws")
