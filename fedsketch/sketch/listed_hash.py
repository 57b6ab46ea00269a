"""A hash given as lists of buckets and signs, in csvec's layout, and the same lists for a rotated hash."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch import kernels
from fedsketch.errors import FedsketchError
from fedsketch.kernels import RotatedHash

_PIECE = 1 << 20


@dataclass(frozen=True, eq=False)
class ListedHash:
    """`buckets` and `signs` cover one block of coordinates. Each block repeats them with an offset and a sign."""

    size: int
    columns: int
    rows: int
    buckets: Tensor
    signs: Tensor
    offsets: Tensor
    flips: Tensor

    def __post_init__(self) -> None:
        blocks = self.offsets.numel()
        shapes = dict.fromkeys([(self.rows, self.size), (self.rows, -(-self.size // blocks))])
        if self.buckets.shape not in shapes or self.signs.shape != self.buckets.shape:
            raise FedsketchError(
                f"buckets and signs must both have shape {' or '.join(map(str, shapes))}, "
                f"not {tuple(self.buckets.shape)} and {tuple(self.signs.shape)}"
            )
        for name, x in (("buckets", self.buckets), ("blockOffsets", self.offsets)):
            low, high = (bound.item() for bound in x.aminmax())
            if x.is_floating_point() or low < 0 or high >= self.columns:
                raise FedsketchError(
                    f"{name} must be integers from 0 to {self.columns - 1}, not {x.dtype} from {low} to {high}"
                )
        for name, x in (("signs", self.signs), ("blockSigns", self.flips[None])):
            if not all((row.abs() == 1).all() for row in x):
                raise FedsketchError(f"{name} must hold only 1 and -1")

    def lists(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.buckets, self.signs, self.offsets, self.flips

    def to(self, device: torch.device) -> "ListedHash":
        if all(x.device == device for x in self.lists()):
            return self
        return ListedHash(self.size, self.columns, self.rows, *(x.to(device) for x in self.lists()))

    def locate(self, row: int, index: Tensor) -> tuple[Tensor, Tensor]:
        block, place = index // self.buckets.shape[1], index % self.buckets.shape[1]
        bucket = (self.buckets[row][place].long() + self.offsets[block]) % self.columns
        return bucket, self.signs[row][place].float() * self.flips[block].float()

    def listed_row(self, row: int) -> tuple[Tensor, Tensor]:
        """The bucket and the sign of every coordinate."""
        blocks = -(-self.size // self.buckets.shape[1])
        buckets, signs = self.buckets[row].long(), self.signs[row].float()
        if self.offsets.any() or blocks > 1:
            buckets = (buckets + self.offsets[:blocks, None]).remainder_(self.columns).flatten()[: self.size]
        return buckets, (signs * self.flips[:blocks, None].float()).flatten()[: self.size]

    def accumulate(self, table: Tensor, vector: Tensor) -> None:
        for row, cells in enumerate(table):
            buckets, signs = self.listed_row(row)
            values = signs * vector
            cells += values.new_zeros(self.columns).index_add_(0, buckets, values)

    def medians(self, table: Tensor, index: Tensor) -> Tensor:
        table = table.to(torch.promote_types(table.dtype, torch.float32))
        places = (self.locate(row, index) for row in range(self.rows))
        return kernels.median(torch.stack([cells[b] * s for cells, (b, s) in zip(table, places, strict=True)]))

    def estimates(self, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Every coordinate and its median estimate, a piece at a time."""
        kernels.require_finite(table)
        for start in range(0, self.size, _PIECE):
            index = torch.arange(start, min(start + _PIECE, self.size), device=table.device)
            yield index, self.medians(table, index)


Hash = RotatedHash | ListedHash


def listed_row(hash: Hash, row: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The int64 bucket and the float32 sign of every coordinate."""
    if isinstance(hash, ListedHash):
        return hash.to(device).listed_row(row)
    # Unsketching a row that holds its own bucket numbers reads the hash off at the kernels' speed.
    exact = torch.float32 if hash.columns < 2**24 else torch.float64
    signed = kernels.unsketch(torch.arange(1, hash.columns + 1, device=device).to(exact)[None], hash.row(row))
    return signed.abs().long().sub_(1), signed.sign().float()


def same(a: Hash, b: Hash, device: torch.device) -> bool:
    """Whether two hashes of one shape place every coordinate alike."""
    if a == b or (isinstance(a, RotatedHash) and isinstance(b, RotatedHash)):
        return a == b
    rows = ((listed_row(a, row, device), listed_row(b, row, device)) for row in range(a.rows))
    return all(torch.equal(x, y) for first, second in rows for x, y in zip(first, second, strict=True))
