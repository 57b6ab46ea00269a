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

_EDGE = 1e-6


class _Draws(KernelMode):
    """A draw of one number is made `high` or low, so that a layer which is skipped at random is so in each trial."""

    def __init__(self, high: bool) -> None:
        super().__init__()
        self._high, self.kernels, self.has_single_draw = high, 0, False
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
        self.kernels += 1
        draws, outputs = self._behind(tensors_in(args, kwargs)), tensors_in(result)
        if is_random(func, args, kwargs or {}):
            draws |= 1 << len(self._sizes)
            self._sizes.append(outputs[0].numel())
            if outputs[0].numel() == 1:
                self.has_single_draw, name = True, func.overloadpacket.__name__
                if name.startswith("bernoulli"):
                    outputs[0].fill_(self._high)
                elif outputs[0].is_floating_point():
                    outputs[0].fill_(1 - _EDGE if self._high else _EDGE)
        for x in outputs if draws else ():
            if x.layout == torch.strided:
                self._reached[x.untyped_storage()] = draws
        return result


def require_own_draws(losses: Callable[[Batch], Tensor], batch: Batch) -> None:
    """Two copies of the batch's first example must draw twice as many values as one, and none may pick their path."""

    def trial(copies: int, high: bool) -> tuple[int, _Draws]:
        examples = take(batch, [0] * copies)
        with _Draws(high) as draws:
            return draws.values_behind(losses(examples)), draws

    (of_one, _), (of_two, draws) = trial(1, True), trial(2, True)
    if of_two != 2 * of_one:
        raise Unbatchable("the examples of a batch share random draws")
    if draws.has_single_draw and trial(2, False)[1].kernels != draws.kernels:
        raise Unbatchable("one random draw picks the layers for all the examples of a batch, as in LayerDrop")
