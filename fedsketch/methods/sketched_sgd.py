"""`sketched-sgd` (Ivkin et al. 2019): workers sketch their error, and the server finds P k candidates in the sum.

A second exchange collects their exact values, and the top k of those are the update. With P = 0 there is none, and
the update is the sketch's own top k. No sketch outlives its round, so each round has a new hash.
"""

from torch import Tensor

from fedsketch import kernels
from fedsketch.errors import FedsketchError
from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors, reads
from fedsketch.methods.error_feedback import WorkerErrorFeedback


class SketchedSGD(WorkerErrorFeedback):
    takes = reads(rows=5, top_k=None, candidates=2, error_feedback=True)
    is_linear = True
    lr_factors = (1.0, 0.3)

    def setup(self) -> None:
        self._k = self.top_k(0.8 / (self.options.candidates + 2))
        self._asked = min(round(self.options.candidates * self._k), self.size)
        self._columns = self.options.columns or (self.budget() - self._asked) // self.options.rows
        if self._columns < 1:
            raise FedsketchError(
                f"compression {self.options.compression:g} leaves {self.budget()} values a round, too few for "
                f"{self._asked} candidates and {self.options.rows} rows: lower compression, top-k or candidates"
            )

    def hash(self, round: int) -> kernels.RotatedHash:
        return kernels.RotatedHash(self.size, self._columns, self.options.rows, self.hash_seed(round))

    def compress(self, error: Tensor, round: int, state: Tensors) -> Tensors:
        if 0 < (kept := self.options.truncate * self._k) < self.size:
            error = sparse.dense(sparse.top(error, kept), self.size)
        return {"table": kernels.sketch(error, self.hash(round))}

    def request(self, mean: Tensors, round: int) -> Tensor | None:
        return kernels.top_k(mean["table"], self.hash(round), self._asked)[0] if self._asked else None

    def answer(self, index: Tensor, state: Tensors) -> Tensor:
        return state["error"][index]

    def select(self, mean: Tensors, round: int) -> Tensors:
        if not self._asked:
            return sparse.pairs(*kernels.top_k(mean["table"], self.hash(round), self._k), self.size)
        best = kernels.largest(mean["exact"], self._k)
        return sparse.pairs(mean["requested"][best], mean["exact"][best], self.size)
