"""The term of a convolution."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fedsketch.clipping.terms import Formed, Outer, Product
from fedsketch.kernels import RotatedHash, fused
from fedsketch.kernels.fused.reference import cleaned, folded
from fedsketch.kernels.reference import wide

_FEW_POSITIONS = 16


@contextlib.contextmanager
def as_precise_as_matmul() -> Iterator[None]:
    """cuDNN uses TF32 by default, which would round a sum more coarsely than the norms that bound it.

    A level of torch's setting that inherits reads as its parent does, so writing that back would pin it. Going down
    from the top, a level is written only if it has not followed its parent, and so has a value of its own.
    """
    backends: Any = torch.backends
    with contextlib.ExitStack() as undo:
        if backends.cudnn.conv.fp32_precision == "tf32" != backends.cuda.matmul.fp32_precision:
            for level in (backends, backends.cudnn, backends.cudnn.conv):
                if level.fp32_precision != "ieee":
                    undo.callback(setattr, level, "fp32_precision", level.fp32_precision)
                    level.fp32_precision = "ieee"
        yield


class Windows(Product):
    """The sum over windows of fold(left) times the window of `image`. An example may span several rows."""

    def __init__(
        self, left: Tensor, hash: RotatedHash | None, image: Tensor, geometry: fused.Geometry, size: int
    ) -> None:
        self._left, self._hash, self._image, self._geometry = left, hash, image, geometry
        self.size, self.device, self._rows = size, left.device, len(left) // size
        groups = geometry.groups
        self._height = left.shape[1] // groups if hash is None else hash.columns
        self._width = image.shape[1] // groups * math.prod(geometry.kernel)
        self._positions = self._rows * math.prod(geometry.positions)
        self.cells = groups * self._height * self._width
        self.held = self._positions * left.shape[1] + image.numel() // size
        if groups == 1:
            self.ghost_cost = self._positions * (self._height + self._width) / self.cells

    def simplest(self) -> Product:
        """With few windows, unfolding once beats doing it for the norm and convolving for the sum."""
        return self._outer() if self.ghost_cost < 1 and self._positions <= _FEW_POSITIONS else self

    def _outer(self) -> Outer:
        left = self._left.flatten(2).mT.reshape(self.size, self._positions, -1)
        return Outer(
            left,
            fused.backend(left).unfolded(self._image, self._geometry).reshape(self.size, self._positions, -1),
            self._hash,
        )

    def examples(self, which: slice) -> "Windows":
        left, image = (x.unflatten(0, (self.size, -1))[which].flatten(0, 1) for x in (self._left, self._image))
        return type(self)(left, self._hash, image, self._geometry, len(left) // self._rows)

    def joined(self, count: int) -> "Windows":
        return _JoinedWindows(self._left, self._hash, self._image, self._geometry, self.size // count)

    def formed(self) -> Formed:
        tables, squares = fused.backend(self._left).window_products(self._left, self._hash, self._image, self._geometry)
        return Formed(tables, squares) if self._rows == 1 else Formed(tables.unflatten(0, (self.size, -1)).sum(1))

    def squares(self) -> Tensor:
        if self.ghost_cost < 1:
            return self._outer().squares()
        return self.squares_by_tiles(self.cells + self._positions * self._geometry.groups * self._width)

    def add_to(self, total: Tensor, scale: Tensor) -> None:
        geometry, scale = self._geometry, scale[:, None].expand(-1, self._rows).flatten()
        left = folded(self._left.unflatten(1, (geometry.groups, -1)), self._hash, 2).flatten(1, 2)
        left = cleaned(left, scale) * scale.view(-1, *[1] * (left.dim() - 1))
        image = geometry.padded(cleaned(wide(self._image), scale)).to(left.dtype)
        shape = (left.shape[1], image.shape[1] // geometry.groups, *geometry.kernel)
        zeros = [0] * len(geometry.kernel)
        with as_precise_as_matmul():
            _, gradient, _ = torch.ops.aten.convolution_backward(
                left, image, total.view(shape), None, geometry.stride, zeros, geometry.dilation, False, zeros,
                geometry.groups, (False, True, False),
            )  # fmt: skip
        total.view(shape).add_(gradient)


class _JoinedWindows(Windows):
    """An example spans so many rows that there may be no room for a table for each of them."""

    def formed(self) -> Formed:
        if self._geometry.groups == 1:
            return self._outer().formed()
        tables = wide(self._left.new_zeros(self.size, self.cells))
        for i, table in enumerate(tables):
            self.examples(slice(i, i + 1)).add_to(table, table.new_ones(1))
        return Formed(tables)
