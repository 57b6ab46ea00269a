"""`pkk`: each worker sends its top P k, and the server keeps the top k of their sum.

A worker may have left out some of those, so a second exchange collects their exact values.
"""

from torch import Tensor

from fedsketch import kernels
from fedsketch.errors import FedsketchError
from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors, reads
from fedsketch.methods.error_feedback import WorkerErrorFeedback


class Pkk(WorkerErrorFeedback):
    takes = reads(top_k=None, candidates=2, error_feedback=True)
    lr_factors = (1.5, 1.0)

    def setup(self) -> None:
        if not self.options.candidates:
            raise FedsketchError("method pkk needs candidates of at least 1")
        self._k = self.top_k(1 / max(2 * self.options.candidates + 1, 3))
        self._sent = min(round(self.options.candidates * self._k), self.size)

    def compress(self, error: Tensor, round: int, state: Tensors) -> Tensors:
        return sparse.top(error, self._sent)

    def request(self, mean: Tensors, round: int) -> Tensor:
        index = kernels.largest(mean["sparse"], self._k)
        return index[mean["sparse"][index] != 0]

    def answer(self, index: Tensor, state: Tensors) -> Tensor:
        return state["error"][index]

    def select(self, mean: Tensors, round: int) -> Tensors:
        return sparse.pairs(mean["requested"], mean["exact"], self.size)
