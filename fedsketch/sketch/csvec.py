"""CountSketch under the names that users of csvec know. Pickles name this module, so it cannot move."""

import copy
from collections.abc import Iterable
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedsketch import kernels
from fedsketch.errors import FedsketchError
from fedsketch.sketch import arguments
from fedsketch.sketch.count_sketch import CountSketch, dense
from fedsketch.sketch.listed_hash import Hash, ListedHash, listed_row, same

_FORMAT = 1
_LISTS = ("buckets", "signs", "blockOffsets", "blockSigns")


class _HashList:
    """One of the four lists that spell out a hash: built when first read, and checked at the use after assignment."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, sketch: "CSVec", owner: type | None = None) -> Any:
        return self if sketch is None else sketch._list(self._name)

    def __set__(self, sketch: "CSVec", value: Tensor | np.ndarray | None) -> None:
        if value is None and self._name.startswith("block"):  # what code sends when numBlocks is 1
            sketch._assigned.pop(self._name, None)
        else:
            sketch._assigned[self._name] = arguments.tensor(self._name, value)
        sketch._hash = None


class CSVec:
    """An `r` by `c` count-sketch of vectors of length `d`. Sketches of one shape and `seed` share their hash.

    `device` defaults to the GPU where there is one. The hash takes no memory and no set-up, so `doInitialize`
    changes nothing, and `numBlocks` only says how to read assigned `buckets` and `signs`.
    """

    buckets = _HashList()
    signs = _HashList()
    blockOffsets = _HashList()
    blockSigns = _HashList()

    def __init__(
        self,
        d: int,
        c: int,
        r: int,
        doInitialize: bool = True,
        device: torch.device | str | None = None,
        numBlocks: int = 1,
        *,
        seed: int = 0,
    ) -> None:
        self.d, self.c, self.r = arguments.whole("d", d, 1), arguments.whole("c", c, 1), arguments.whole("r", r, 1)
        self.numBlocks = arguments.whole("numBlocks", numBlocks, 1)
        self.device = device if device is not None else "cuda" if torch.cuda.is_available() else "cpu"
        self._seed = arguments.whole("seed", seed, 0, 2**64 - 1)
        self._seeded = kernels.RotatedHash(self.d, self.c, self.r, kernels.derive(self._seed, 0))
        self._hash: Hash | None = self._seeded  # None while assigned lists await their check
        self._assigned: dict[str, Tensor] = {}
        self._built: dict[str, Tensor] = {}
        self._table = kernels.zeros((self.r, self.c), torch.float32, arguments.usable_device(self.device))

    @property
    def table(self) -> Tensor:
        """The (r, c) cells. An assigned table is not copied, and the sketch follows it to its device."""
        return self._table

    @table.setter
    def table(self, table: Tensor | np.ndarray) -> None:
        table = arguments.tensor("the table", table)
        if table.shape != (self.r, self.c) or not table.is_floating_point():
            raise FedsketchError(
                f"the sketch takes a floating-point table of shape {(self.r, self.c)}, "
                f"not {table.dtype} of shape {tuple(table.shape)}"
            )
        if table.device != self._table.device:
            self.device = str(table.device)
        self._table = table

    def accumulateVec(self, vec: Tensor) -> None:
        """Adds the sketch of `vec` to `table`."""
        self._sketch().add(vec)

    def accumulateTable(self, table: Tensor) -> None:
        """Adds a table that was made with the same hash. A bare table cannot show that it was."""
        self._table += kernels.checked_on(self._table.device, table, (self.r, self.c), "table")

    def zero(self) -> None:
        self._table.zero_()

    def unSketch(self, k: int | None = None, epsilon: float | None = None) -> Tensor:
        """A vector of median estimates: the `k` largest, or those of magnitude `epsilon * l2estimate()` or more."""
        if (k is None) == (epsilon is None):
            raise FedsketchError("unSketch takes exactly one of k and epsilon")
        sketch = self._sketch()
        if k is not None:
            return dense(sketch.top_k(arguments.whole("k", k, 0, self.d)), self.d)
        share = arguments.finite("epsilon", epsilon)
        if share < 0:
            raise FedsketchError(f"epsilon must be at least 0, not {share}")
        return dense(sketch.at_least(share * sketch.norm()), self.d)

    def l2estimate(self) -> float:
        """An estimate of the sketched vector's Euclidean norm."""
        return np.float64(self._sketch().norm())

    @classmethod
    def median(cls, csvecs: Iterable["CSVec"]) -> "CSVec":
        """A new sketch that holds the median of each cell."""
        sketches = list(csvecs)
        if not sketches or not all(isinstance(sketch, CSVec) for sketch in sketches):
            raise FedsketchError(f"median takes one CSVec or more, not {[type(x).__name__ for x in sketches]}")
        for other in sketches[1:]:
            sketches[0]._require_match(other)
        return sketches[0]._with(kernels.median(torch.stack([sketch.table for sketch in sketches])))

    def half_(self) -> None:
        """Rounds the table to float16, unless that would turn a finite cell into infinity."""
        half = self._table.half()
        lost = self._table[half.isinf() & self._table.isfinite()]
        if len(lost):
            raise FedsketchError(f"the table holds {float(lost.abs().max()):g}, but float16 ends at 65504")
        self._table = half

    def float_(self) -> None:
        self._table = self._table.float()

    def cpu_(self) -> None:
        self.table = self._table.cpu()

    def cuda_(self, device: torch.device | str = "cuda") -> None:
        self.table = self._table.to(arguments.usable_device(device))
        self.device = device

    def __iadd__(self, other: "CSVec | Tensor") -> Self:
        if isinstance(other, CSVec):
            self._require_match(other)
            self._table += other.table
        elif isinstance(other, Tensor):
            self.accumulateVec(other)
        else:
            raise FedsketchError(f"a CSVec can be added to a CSVec or a vector, not to {type(other).__name__}")
        return self

    def __add__(self, other: "CSVec | Tensor") -> Self:
        return copy.deepcopy(self).__iadd__(other)

    def __radd__(self, other: Any) -> Self:
        return copy.deepcopy(self) if isinstance(other, Real) and other == 0 else self + other  # sum() starts at 0

    def __imul__(self, factor: float) -> Self:
        self._table *= arguments.finite("the factor", factor)
        return self

    def __mul__(self, factor: float) -> Self:
        return copy.deepcopy(self).__imul__(factor)

    __rmul__ = __mul__

    def __itruediv__(self, divisor: float) -> Self:
        divisor = arguments.finite("the divisor", divisor)
        if divisor == 0:
            raise FedsketchError("a CSVec cannot be divided by zero")
        self._table /= divisor
        return self

    def __truediv__(self, divisor: float) -> Self:
        return copy.deepcopy(self).__itruediv__(divisor)

    def __repr__(self) -> str:
        hash = f"seed={self._seed}" if self._hash is self._seeded else "assigned buckets and signs"
        return f"CSVec({self._seeded.describe()}, device={self._table.device}, {hash})"

    def __copy__(self) -> Self:
        return self._with(self._table)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._with(self._table.clone())

    def __getstate__(self) -> dict[str, Any]:
        hash = self._sketch().hash
        lists = dict(zip(_LISTS, hash.lists(), strict=True)) if isinstance(hash, ListedHash) else {}
        shape = {"d": self.d, "c": self.c, "r": self.r, "numBlocks": self.numBlocks}
        return {"format": _FORMAT, **shape, "seed": self._seed, "table": self._table, "lists": lists}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments.require_format(state, _FORMAT, "CSVec")
        CSVec.__init__(self, state["d"], state["c"], state["r"], True, "cpu", state["numBlocks"], seed=state["seed"])
        self.table = state["table"]
        for name, value in state["lists"].items():
            setattr(self, name, value)

    def _with(self, table: Tensor) -> Self:
        """A sketch of the same hash around another table."""
        self._sketch()
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _table=table, _assigned=dict(self._assigned), _built=dict(self._built))
        return twin

    def _sketch(self) -> CountSketch:
        device = self._table.device
        if self._hash is None:
            self._hash = self._assigned_hash(device)
        if isinstance(self._hash, ListedHash):
            self._hash = self._hash.to(device)
        return CountSketch(self._hash, self._table)

    def _assigned_hash(self, device: torch.device) -> Hash:
        """Lists that spell out the seed's own hash get its kernels."""
        if not self._assigned:
            return self._seeded
        blocked = "buckets" in self._assigned and self._assigned["buckets"].shape[-1:] < (self.d,)
        needed = _LISTS if blocked and self.numBlocks > 1 else _LISTS[:2]
        if missing := [name for name in needed if name not in self._assigned]:
            raise FedsketchError(f"the sketch was assigned {', '.join(self._assigned)} but not {', '.join(missing)}")
        for name in _LISTS[2:]:
            if (shape := tuple(self._list(name).shape)) != (self.numBlocks,):
                raise FedsketchError(f"with numBlocks={self.numBlocks}, {name} cannot have shape {shape}")
        listed = ListedHash(self.d, self.c, self.r, *(self._list(name).to(device) for name in _LISTS))
        return self._seeded if same(listed, self._seeded, device) else listed

    def _list(self, name: str) -> Tensor:
        device = self._table.device
        if name in self._assigned:
            return self._assigned[name]
        if name.startswith("block"):  # our lists cover all d coordinates, so no block is shifted or flipped
            return torch.full((self.numBlocks,), int(name == "blockSigns"), device=device)
        if name not in self._built or self._built[name].device != device:
            rows = [listed_row(self._seeded, row, device)[_LISTS.index(name)] for row in range(self.r)]
            self._built[name] = torch.stack(rows)
        return self._built[name]

    def _require_match(self, other: "CSVec") -> None:
        ours, theirs, device = self._sketch().hash, other._sketch().hash, self._table.device
        if (self.d, self.c, self.r) != (other.d, other.c, other.r):
            difference = "shapes"
        elif device != other.table.device:
            difference = "devices"
        elif not same(ours, theirs, device):
            difference = "hashes"
        else:
            return
        raise FedsketchError(f"cannot combine {self} with {other}: their {difference} differ")
