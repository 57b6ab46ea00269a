"""`pkk`: each worker sends its top P k, and the server keeps the top k of their sum.

A worker may have left out some of those, so a second exchange collects their exact values.
"""

from torch import Tensor, nn

from fedsketch import kernels
from fedsketch.errors import FedsketchError
from fedsketch.methods import sparse
from fedsketch.methods.base import Options, Tensors, reads
from fedsketch.methods.memory import WorkerMemory
from fedsketch.privacy.traits import Traits


class Pkk(WorkerMemory):
    traits = Traits(remembers=True, nonlinear=True, answers=True, steps_locally=False)
    takes = reads(top_k=None, candidates=2, error_feedback=True)

    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__(model, options)
        if not options.candidates:
            raise FedsketchError("method pkk needs candidates of at least 1")
        self._k = self.top_k(1 / max(2 * options.candidates + 1, 3))
        self._sent = min(round(options.candidates * self._k), self.size)

    def compress(self, error: Tensor, round: int, state: Tensors) -> Tensors:
        return sparse.top(error, self._sent)

    def request(self, mean: Tensors, round: int) -> Tensor:
        index = kernels.largest(mean["sparse"], self._k)
        return index[mean["sparse"][index] != 0]

    def select(self, mean: Tensors, round: int) -> Tensors:
        return sparse.pairs(mean["requested"], mean["exact"], self.size)
