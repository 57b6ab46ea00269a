"""Where a convolution's windows lie on its input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Geometry:
    """Each tuple has an entry for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    margin: tuple[int, ...]  # zeros before the first value
    positions: tuple[int, ...]  # how many windows there are
    groups: int

    @property
    def spans(self) -> list[int]:
        return [gap * (size - 1) + 1 for size, gap in zip(self.kernel, self.dilation, strict=True)]

    @property
    def extents(self) -> list[int]:
        """The size of the padded input that the windows cover exactly."""
        return [(n - 1) * step + span for n, step, span in zip(self.positions, self.stride, self.spans, strict=True)]

    def padded(self, image: Tensor, extents: Sequence[int] | None = None) -> Tensor:
        """Pads or crops (rows, channels, ...) to `extents`."""
        sides = zip(self.margin, image.shape[2:], extents or self.extents, strict=True)
        amounts = [amount for before, size, end in reversed(list(sides)) for amount in (before, end - before - size)]
        return F.pad(image, amounts) if any(amounts) else image

    def unfolded(self, image: Tensor) -> Tensor:
        """(rows, groups, positions, a group's channels x kernel), as a copy."""
        x, rank = self.padded(image), len(self.kernel)
        steps = x.stride()[2:]
        windows = x.as_strided(
            (len(x), x.shape[1], *self.kernel, *self.positions),
            (*x.stride()[:2], *(s * g for s, g in zip(steps * 2, self.dilation + self.stride, strict=True))),
        ).unflatten(1, (self.groups, -1))
        count, width = math.prod(self.positions), math.prod(windows.shape[2 : 3 + rank])
        if self.positions[-1] >= self.kernel[-1]:  # copy along the longer runs
            return windows.reshape(len(x), self.groups, width, count).mT
        return (
            windows.flatten(0, 1)
            .movedim(tuple(range(1, 2 + rank)), tuple(range(-1 - rank, 0)))
            .reshape(len(x), self.groups, count, width)
        )


def grid_offsets(steps: Sequence[Sequence[int]]) -> Tensor:
    """Every sum of one entry from each of `steps`, in row-major order."""
    total = torch.zeros(1, dtype=torch.int64)
    for axis in steps:
        total = (total[:, None] + torch.tensor(axis, dtype=torch.int64)).flatten()
    return total
