"""The factored sketch: a count-sketch of a weight, made of one fold of each of its first two axes.

Entry (i, j) goes to bucket (h1(i), h2(j)) with sign s1(i) s2(j). So the sketch of sum_t g_t a_t^T is
the same sum over folded g and folded a, and the gradient itself need never be formed. Rows are scaled
by 1 / sqrt(rows), which gives the whole table the gradient's norm on average.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedsketch import kernels
from fedsketch.kernels import RotatedHash
from fedsketch.kernels.reference import wide
from fedsketch.sketch.layout import Block, Layout


class Part:
    """One parameter in one row of a table: its two hashes, its cells, and the factor on them."""

    def __init__(self, block: Block, key: int, start: int, scale: float = 1.0) -> None:
        self.block, self.scale = block, scale
        self.cells = slice(start, start + block.cells)
        hashes: list[RotatedHash | None] = [None, None]
        for axis, (size, side) in enumerate(zip(block.shape[:2], block.folded, strict=False)):
            groups = block.groups if axis == 0 else 1
            if side < size and not block.aim:
                hashes[axis] = RotatedHash(size // groups, side // groups, 1, kernels.derive(key, axis))
        self.hashes = tuple(hashes)

    def fold(self, x: Tensor, axis: int, dim: int, groups: int = 1) -> Tensor:
        """Folds dimension `dim` of `x`, which runs `groups` times along the parameter's `axis`."""
        hash = self.hashes[axis]
        if hash is None:
            return x
        if groups == 1:
            return kernels.fold(x, hash, dim)
        dim %= x.dim()
        return kernels.fold(x.unflatten(dim, (groups, -1)), hash, dim + 1).flatten(dim, dim + 1)

    def before_hash(self, x: Tensor, dim: int) -> Tensor:
        """What a kernel that applies `hashes[0]` as it reads must be given, for `x` to be folded along axis 0."""
        return x

    def sketch(self, gradients: Tensor) -> Tensor:
        """(examples, *shape) -> (examples, cells)"""
        folded = self.fold(self.fold(gradients, 0, 1, self.block.groups), 1, 2)
        return folded.reshape(len(gradients), self.block.cells)

    def unsketch(self, table: Tensor) -> Tensor:
        x = table[self.cells].view(self.block.folded)
        outputs, inputs = self.hashes
        if inputs is not None:
            x = kernels.unfold(x, inputs, 1)
        if outputs is not None:
            x = kernels.unfold(x.unflatten(0, (self.block.groups, -1)), outputs, 1).flatten(0, 1)
        return x


class AimedPart(Part):
    """Each axis is folded by a dense basis that `key` draws from the block's aim (docs/aimed.md).

    `unsketch` is the transpose of `sketch`, so the two together precondition a gradient, and do not estimate it.
    """

    def __init__(self, block: Block, key: int, start: int, scale: float = 1.0) -> None:
        super().__init__(block, key, start, scale)
        assert block.aim
        self.bases = block.aim.bases(block.folded or (1,), key)

    def fold(self, x: Tensor, axis: int, dim: int, groups: int = 1) -> Tensor:
        if axis >= len(self.bases) or groups > 1:  # a grouped convolution's gradients are formed, and folded then
            return x
        return _times(x.detach(), self.bases[axis], dim)

    def before_hash(self, x: Tensor, dim: int) -> Tensor:
        return self.fold(x, 0, dim)

    def sketch(self, gradients: Tensor) -> Tensor:
        x = gradients if self.block.shape else gradients[:, None]
        return self.fold(self.fold(x, 1, 2), 0, 1).reshape(len(gradients), self.block.cells)

    def unsketch(self, table: Tensor) -> Tensor:
        x = table[self.cells].view(self.block.folded or (1,))
        first, *others = self.bases
        x = _times(x, others[0].T, 1) if others else x
        return (first.to(x) @ x.reshape(len(x), -1)).view(self.block.shape)


def _times(x: Tensor, matrix: Tensor, dim: int) -> Tensor:
    x = wide(x)
    with torch.autocast(x.device.type, enabled=False):
        return (x.movedim(dim, -1) @ matrix.to(x)).movedim(-1, dim).contiguous()


def _hashes(parts: Sequence[Part], axis: int) -> list[RotatedHash]:
    return [hash for part in parts if (hash := part.hashes[axis])]


def fold_each(parts: Sequence[Part], x: Tensor, axis: int) -> list[Tensor]:
    """The last dimension of `x` as each of a parameter's parts folds it. The CPU reads `x` once for all of them."""
    hashes = _hashes(parts, axis)
    if len(hashes) < 2 or not x.is_cpu or x.shape[-1] != hashes[0].size or not x.is_contiguous():
        return [part.fold(x, axis, -1) for part in parts]
    folded = kernels.backend("cpu").fold_rows(x.detach().view(-1, x.shape[-1]), hashes)
    return list(folded.view(len(hashes), *x.shape[:-1], hashes[0].columns).unbind())


def _is_folded_matrix(part: Part, x: Tensor) -> bool:
    """Whether the CPU's kernels for all of a sketch's rows at once can take the part."""
    return x.is_cpu and len(part.block.shape) == 2 and part.block.groups == 1 and any(part.hashes)


def _sketches(parts: Sequence[Part], x: Tensor) -> list[Tensor]:
    """A parameter's cells in each of its parts, before their scale."""
    if len(parts) == 1 or not _is_folded_matrix(parts[0], x):
        return [part.sketch(x[None])[0] for part in parts]
    fold, narrow = kernels.backend("cpu").fold_rows, fold_each(parts, x.detach().contiguous(), 1)
    if not parts[0].hashes[0]:
        return [y.flatten() for y in narrow]
    return [fold(y.T.contiguous(), [hash])[0].T.flatten() for y, hash in zip(narrow, _hashes(parts, 0), strict=True)]


def _summed(parts: Sequence[Part], table: Tensor) -> Tensor:
    """The scaled sum of several parts' estimates, as a new tensor. The CPU writes a matrix once for all of them."""
    first, block = parts[0], parts[0].block
    if _is_folded_matrix(first, table):
        rows = wide(torch.stack([table[part.cells] for part in parts]).detach()).view(-1, *block.folded)
        return kernels.backend("cpu").unfold_rows(rows.mul_(first.scale), _hashes(parts, 0), _hashes(parts, 1))
    total = first.unsketch(table) if any(first.hashes) else first.unsketch(table).clone()
    for part in parts[1:]:
        total += part.unsketch(table)
    return total.mul_(first.scale)


class FactoredSketch:
    """A layout with the hashes that `seed` picks. Tables are flat: whole blocks, then row after row."""

    def __init__(self, layout: Layout, seed: int) -> None:
        self.layout = layout
        self.parts: dict[str, list[Part]] = {}
        rows = [layout.whole_cells + row * layout.columns for row in range(layout.rows)]
        for number, block in enumerate(layout.blocks):
            starts = [0] if block.whole else rows
            kind = AimedPart if block.aim else Part
            self.parts[block.name] = [
                kind(block, kernels.derive(seed, number, row), start + block.start, len(starts) ** -0.5)
                for row, start in enumerate(starts)
            ]

    def sketch(self, tensors: Mapping[str, Tensor]) -> Tensor:
        pieces = [
            (part.cells.start, cells * part.scale)
            for name, parts in self.parts.items()
            for part, cells in zip(parts, _sketches(parts, tensors[name]), strict=True)
        ]
        return torch.cat([cells for _, cells in sorted(pieces, key=lambda piece: piece[0])])

    def unsketch(self, table: Tensor) -> dict[str, Tensor]:
        """The linear, unbiased estimate of each parameter. A block that is not folded may be a view."""
        return {
            name: _summed(parts, table) if len(parts) > 1 else parts[0].unsketch(table)
            for name, parts in self.parts.items()
        }

    def medians(self, table: Tensor) -> Tensor:
        """The median over the rows of each coordinate's estimate, as one vector."""
        medians = []
        for parts in self.parts.values():
            x, rows = [part.unsketch(table) for part in parts], len(parts)
            for low in range(rows // 2 + 1):  # far faster than sorting along a short axis
                for high in range(low + 1, rows):
                    x[low], x[high] = torch.minimum(x[low], x[high]), torch.maximum(x[low], x[high])
            median = x[rows // 2] if rows % 2 else (x[rows // 2 - 1] + x[rows // 2]) / 2
            medians.append(median.flatten() / parts[0].scale)
        return torch.cat(medians)

    def touched(self, index: Tensor) -> Tensor:
        """The cells that the coordinates in `index` (ascending, as in `medians`) land in."""
        cells, first = [], 0
        for parts in self.parts.values():
            block = parts[0].block
            size, rest = math.prod(block.shape), math.prod(block.shape[2:])
            inputs, folded_inputs = math.prod(block.shape[1:2]), math.prod(block.folded[1:2])
            local = index[(index >= first) & (index < first + size)] - first
            i, j, k = local // (inputs * rest), local // rest % inputs, local % rest
            for part in parts:
                row, column = (_bucket(hash, at) for hash, at in zip(part.hashes, (i, j), strict=True))
                cells.append(part.cells.start + (row * folded_inputs + column) * rest + k)
            first += size
        return torch.cat(cells)


def _bucket(hash: RotatedHash | None, channel: Tensor) -> Tensor:
    if hash is None:
        return channel
    return channel // hash.size * hash.columns + hash.locate(0, channel % hash.size)[0]
