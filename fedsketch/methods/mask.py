"""Which parameters travel whole, and how they are kept apart from those that are compressed."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from fedsketch.errors import FedsketchError


def whole_names(parameters: Mapping[str, nn.Parameter], patterns: Sequence[str], below: int) -> frozenset[str]:
    """Those that match a shell pattern, have fewer than `below` values, or have `do_sketching` false."""
    names = {name for name, p in parameters.items() if p.numel() < below or not getattr(p, "do_sketching", True)}
    for pattern in patterns:
        matches = [name for name in parameters if fnmatchcase(name, pattern)]
        if not matches:
            some = ", ".join(list(parameters)[:8])
            raise FedsketchError(f"unsketched pattern {pattern!r} matches no trainable parameter, such as {some}")
        names.update(matches)
    return frozenset(names)


class Mask:
    """An arranged vector has the compressed parameters first and the whole ones last, each in the model's order."""

    def __init__(self, sizes: Mapping[str, int], whole: Collection[str]) -> None:
        names = list(sizes)
        self._sizes = list(sizes.values())
        self._order = sorted(range(len(names)), key=lambda number: names[number] in whole)
        self.whole = sum(sizes[name] for name in whole)
        self.compressed = sum(self._sizes) - self.whole
        if not self.compressed:
            raise FedsketchError("every parameter is marked as unsketched, which leaves nothing to compress")

    def arrange(self, vector: Tensor) -> Tensor:
        if not self.whole:
            return vector
        pieces = vector.split(self._sizes)
        return torch.cat([pieces[number] for number in self._order])

    def in_model(self, index: Tensor) -> Tensor:
        """Where coordinates of an arranged vector lie in the model's order."""
        if not self.whole:
            return index
        sizes, order = index.new_tensor(self._sizes), index.new_tensor(self._order)
        ends = sizes[order].cumsum(0)
        return index + (sizes.cumsum(0)[order] - ends)[torch.searchsorted(ends, index, right=True)]

    def join(self, compressed: Tensor, whole: Tensor | None) -> Tensor:
        """The two parts of an arranged vector, back in the model's order."""
        if whole is None:
            return compressed
        pieces = torch.cat([compressed, whole]).split([self._sizes[number] for number in self._order])
        placed = dict(zip(self._order, pieces, strict=True))
        return torch.cat([placed[number] for number in range(len(placed))])
