"""A vector's largest values, kept exactly, beside a sketch of the rest. Pickles name this module: it cannot move."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fedsketch import kernels
from fedsketch.errors import FedsketchError
from fedsketch.sketch import arguments
from fedsketch.sketch.count_sketch import Sparse, dense, keep_largest
from fedsketch.sketch.csvec import CSVec

_FORMAT = 1


class TopHCS:
    """One worker's vector: the `h` values of largest magnitude in `topH`, and the others sketched in `csvec`."""

    def __init__(
        self, d: int, c: int, r: int, h: int, numBlocks: int = 1, device: torch.device | str = "cpu", *, seed: int = 0
    ) -> None:
        self.csvec = CSVec(d, c, r, device=device, numBlocks=numBlocks, seed=seed)
        self.d = self.csvec.d
        self.h = arguments.whole("h", h, 0, self.d)
        self._top: Sparse | Tensor = self._nothing()

    @property
    def device(self) -> torch.device | str:
        return self.csvec.device

    @property
    def topH(self) -> Tensor:
        """The exact values, in a vector of length d. It is built when read, and edits to it count."""
        if not isinstance(self._top, Tensor):
            self._top = dense(self._exact(), self.d)
        return self._top

    @topH.setter
    def topH(self, vector: Tensor) -> None:
        self._top = self._checked(arguments.tensor("topH", vector))

    def accumulateVec(self, vec: Tensor) -> None:
        """Adds `vec`. Values already in `topH` are added to it first, and those that drop out are sketched."""
        vec, (index, value) = self._checked(vec), self._exact()
        if self.h or len(index):
            vec = vec.to(value.dtype, copy=True).index_add_(0, index, value)
            index = kernels.largest(vec, self.h)
            value = vec[index]
            vec[index] = 0
        self.csvec.accumulateVec(vec)
        self._top = index, value

    store = accumulateVec

    def accumulateTable(self, table: Tensor) -> None:
        self.csvec.accumulateTable(table)

    def zero(self) -> None:
        self.csvec.zero()
        self._top = self._nothing()

    @classmethod
    def topKSum(cls, workers: Iterable["TopHCS"], k: int, unSketchNum: int = 0) -> Tensor:
        """The top `k` of the workers' exact values plus the estimates from their summed sketches, as a vector.

        Only the `unSketchNum` largest estimates count, or all of them if it is 0. No worker is changed.
        """
        workers = list(workers)
        if not workers or not all(isinstance(worker, TopHCS) for worker in workers):
            raise FedsketchError(f"topKSum takes one TopHCS or more, not {[type(x).__name__ for x in workers]}")
        d = workers[0].d
        k, unSketchNum = arguments.whole("k", k, 0, d), arguments.whole("unSketchNum", unSketchNum, 0, d)
        total = copy.deepcopy(workers[0].csvec)
        total.table = total.table.to(torch.promote_types(total.table.dtype, torch.float32))
        for worker in workers[1:]:
            total += worker.csvec
        sketch, parts = total._sketch(), [worker._exact() for worker in workers]
        held = torch.cat([index for index, _ in parts]).unique()
        if unSketchNum:
            parts.append(sketch.top_k(unSketchNum))
        else:  # a coordinate that no worker holds can win only as one of this many largest estimates
            wanted = torch.cat([held, sketch.top_k(min(d, k + len(held)))[0]]).unique()
            parts.append((wanted, sketch.medians(wanted)))
        union = torch.cat([held, parts[-1][0]]).unique()
        sums = total.table.new_zeros(len(union))
        for index, value in parts:  # a part at a time, so that the order of additions is fixed on a GPU too
            sums[torch.searchsorted(union, index)] += value
        return dense(keep_largest((union, sums), k), d)

    def __getstate__(self) -> dict[str, Any]:
        index, value = self._exact()
        return {"format": _FORMAT, "h": self.h, "csvec": self.csvec, "index": index, "value": value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments.require_format(state, _FORMAT, "TopHCS")
        self.csvec, self.h, self._top = state["csvec"], state["h"], (state["index"], state["value"])
        self.d = self.csvec.d

    def _checked(self, vector: Tensor) -> Tensor:
        return kernels.checked_on(self.csvec.table.device, vector, (self.d,), "vector")

    def _nothing(self) -> Sparse:
        return torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.float32)

    def _exact(self) -> Sparse:
        """What `topH` holds, on the table's device and in at least its precision."""
        if isinstance(self._top, Tensor):
            index = self._top.nonzero()[:, 0]
            value = self._top[index]
        else:
            index, value = self._top
        table = self.csvec.table
        return index.to(table.device), value.to(table.device, torch.promote_types(table.dtype, torch.float32))
