"""Which example each part of a tensor belongs to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rows:
    """Slice i along `axis` belongs to example `owners[i]`, of `size`. With no axis, all belongs to `owners[0]`.

    With no `owners`, the slices lie in the order of the batch, equally many for each example.
    """

    size: int
    axis: int | None = 0
    owners: Tensor | None = None

    @property
    def in_order(self) -> bool:
        return self.owners is None

    def along(self, axis: int) -> "Rows":
        return self if self.axis in (axis, None) else Rows(self.size, axis, self.owners)

    def listed(self, length: int, device: torch.device) -> Tensor:
        """The owner of each of `length` slices."""
        if self.owners is None:
            return torch.arange(length, dtype=torch.int32, device=device) // (length // self.size)
        return self.owners.to(device).expand(length)

    def grid(self, x: Tensor) -> Tensor:
        """The owner of each value of `x`, as a view. Moving it as `x` is moved tells where the examples go."""
        axis, shape = self.axis or 0, x.shape or (1,)
        owners = self.listed(shape[axis], x.device)
        return owners.view(-1, *[1] * (len(shape) - axis - 1)).expand(shape).view(x.shape)

    def agrees(self, other: "Rows", x: Tensor) -> bool:
        """Whether both say the same of `x`."""
        if self.axis != other.axis or (self.owners is None) != (other.owners is None):
            return False
        return self.owners is other.owners or torch.equal(_slim(self.grid(x)), _slim(other.grid(x)))

    def reshaped(self, x: Tensor, shape: Sequence[int]) -> "Rows | None":
        """For `x.reshape(shape)`."""
        if self.axis is None or (self.in_order and self.axis == 0 and shape and shape[0] % self.size == 0):
            return self
        run, kept = math.prod(x.shape[self.axis + 1 :]), len(shape)
        while kept and run % shape[kept - 1] == 0:  # the last axes that lie within one slice
            run, kept = run // shape[kept - 1], kept - 1
        owners = self.listed(x.shape[self.axis], x.device)
        grid = owners[None, :, None].expand(math.prod(x.shape[: self.axis]), -1, run)
        return rows_of(grid.reshape(shape[:kept]), self.size)

    def by_example(self, x: Tensor) -> Tensor:
        """The slices of `x`, whose axis has been moved to the front, in order and filled up with zeros."""
        places, most = self._places if self.axis is not None else self._places_of(len(x))
        return x.new_zeros(self.size * most, *x.shape[1:]).index_copy_(0, places.to(x.device), x)

    @cached_property
    def _places(self) -> tuple[Tensor, int]:
        assert self.owners is not None
        return self._places_of(len(self.owners))

    def _places_of(self, length: int) -> tuple[Tensor, int]:
        assert self.owners is not None
        owners, order = self.owners.expand(length).long().sort(stable=True)
        ranks = torch.arange(length, device=owners.device) - torch.searchsorted(owners, owners)
        most = int(ranks.max()) + 1
        return torch.empty_like(order).index_copy_(0, order, owners * most + ranks), most


def _slim(grid: Tensor) -> Tensor:
    """Without the copies that `expand` has made."""
    return grid[tuple(slice(None if step else 1) for step in grid.stride())]


def rows_of(grid: Tensor, size: int) -> Rows | None:
    """From the owner of each value; None if they vary along more than one axis."""
    grid, varying = _slim(grid), []
    for axis in reversed(range(grid.dim())):
        first = grid.narrow(axis, 0, 1)
        if grid.shape[axis] == 1 or torch.equal(grid, first.expand_as(grid)):
            grid = first
        else:
            varying.append(axis)
    if len(varying) > 1:
        return None
    owners = grid.flatten().clone()
    if not varying:
        return Rows(size, None, owners)
    in_order = Rows(size, varying[0])
    if len(owners) % size == 0 and torch.equal(owners, in_order.listed(len(owners), owners.device)):
        return in_order
    return Rows(size, varying[0], owners)
