"""A parameter as each client of a group has it: the shared start, less `lr` times the sum of its own gradients.

Tensors here have a first axis for the clients, and no operation reaches across it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch.sketch.factored import Part

_MOST_PIECES = 6  # each piece of a low-rank sum costs two small products a pass, and joining them costs a copy
_LARGE_TABLE = 1 << 16


class Dense:
    """Keeps the sum itself."""

    def __init__(self, start: Tensor, lr: float, total: Tensor) -> None:
        self._start, self._lr, self._total = start, lr, total

    def current(self) -> Tensor:
        return torch.sub(self._start, self._total, alpha=self._lr).requires_grad_()

    def add(self, gradient: Tensor) -> None:
        self._total.add_(gradient)

    def scale(self, factor: float) -> None:
        self._total.mul_(factor)

    def is_finite(self) -> bool:
        return bool(self._total.sum().isfinite())

    def tensors(self) -> list[Tensor]:
        return [self._total]

    def sketch(self, part: Part, clients: slice, scale: float, out: Tensor) -> None:
        torch.mul(part.sketch(self._total[clients]), scale, out=out)


@dataclass
class Factors:
    """left^T right is a part of the sum. `right` was a layer's input, and `left` its output's gradient."""

    right: Tensor
    left: Tensor | None = None
    shared: Tensor | None = None  # the output at the starting weights, kept if `right` may come again
    gram: Tensor | None = None

    def add(self, gradient: Tensor) -> None:
        self.left = gradient if self.left is None else self.left + gradient


class LowRank:
    """A linear layer's weight. One product with the start serves all clients, and the sum is never formed."""

    def __init__(self, start: Tensor, lr: float, clients: int) -> None:
        self._start, self._lr, self._clients = start, lr, clients
        self._factors: list[Factors] = []

    def _used(self) -> list[tuple[Tensor, Tensor]]:
        return [(each.left, each.right) for each in self._factors if each.left is not None]

    def tensors(self) -> list[Tensor]:
        return [factor for pair in self._used() for factor in pair]

    def scale(self, factor: float) -> None:
        for each in self._factors:
            if each.left is not None:
                each.left = each.left * factor

    def end_step(self) -> None:
        self._factors = [each for each in self._factors if each.left is not None]
        if len(self._factors) > _MOST_PIECES:
            left, right = (torch.cat(side, 1) for side in zip(*self._used(), strict=True))
            self._factors = [Factors(right, left)]

    def pays(self, more_rows: int) -> bool:
        """Whether the factors, with `more_rows`, would be cheaper than the sum."""
        rows = more_rows + sum(each.right.shape[1] for each in self._factors)
        return rows * sum(self._start.shape) <= self._start.numel()

    def holding(self, x: Tensor) -> Factors | None:
        """The factors whose input is the very memory of `x`, as the data is at each step of a full batch."""
        for each in self._factors:
            if each.shared is not None and each.right.is_set_to(x):
                return each
        return None

    def linear(self, x: Tensor, recurs: bool) -> tuple[Tensor, Factors]:
        """The output for `x`, which is (clients, rows, inputs), and the factors that take its gradient.

        `recurs` promises that the memory of `x` never changes, and that it needs no gradient.
        """
        own = self.holding(x)
        if own is None or (y := own.shared) is None:
            y = (x.flatten(0, 1) @ self._start.T).unflatten(0, x.shape[:2])
            own = Factors(x.detach(), shared=y if recurs else None)
            self._factors.append(own)
        for each in self._factors:
            if each.left is not None:
                gram = x @ each.right.mT if each is not own or own.gram is None else own.gram
                if each is own:
                    own.gram = gram
                add = torch.baddbmm if y is own.shared else Tensor.baddbmm_
                y = add(y, gram, each.left, alpha=-self._lr)
        return (y if y.requires_grad else y.detach().requires_grad_()), own

    def dense(self) -> Dense:
        total = self._start.new_zeros(self._clients, *self._start.shape)
        for left, right in self._used():
            total.baddbmm_(left.mT, right)
        return Dense(self._start, self._lr, total)

    def sketch(self, part: Part, clients: slice, scale: float, out: Tensor) -> None:
        if not (used := self._used()):
            out.zero_()
            return
        left = torch.cat([part.fold(left[clients], 0, 2) for left, _ in used], 1).mul_(scale)
        right = torch.cat([part.fold(right[clients], 1, 2) for _, right in used], 1)
        tables = out.unflatten(1, part.block.folded)
        if out.is_cpu and part.block.cells > _LARGE_TABLE:  # a batched product would be copied into these strided rows
            for table, a, b in zip(tables, left, right, strict=True):
                torch.mm(a.T.float(), b.float(), out=table)
        else:
            tables.copy_(left.mT @ right)
