"""`tophcs`: each worker sends the top h of its error exactly, and a sketch of the rest.

The update is the top k of the exact values plus the sketch's median estimates. Each round has a new hash.
"""

from torch import Tensor

from fedsketch import kernels
from fedsketch.errors import FedsketchError
from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors, reads
from fedsketch.methods.error_feedback import WorkerErrorFeedback


class TopHCS(WorkerErrorFeedback):
    takes = reads(rows=5, top_k=None, top_h=None, error_feedback=True)
    lr_factors = (0.1, 0.2)

    def setup(self) -> None:
        self._k = self.top_k(0.4)
        self._h = self.budget() // 16 if self.options.top_h is None else self.options.top_h
        self._columns = (self.budget() - 2 * self._h) // self.options.rows
        if self._columns < 1:
            raise FedsketchError(
                f"compression {self.options.compression:g} leaves {self.budget()} values a round, too few for "
                f"{self._h} exact pairs and {self.options.rows} rows: lower compression or top-h"
            )

    def hash(self, round: int) -> kernels.RotatedHash:
        return kernels.RotatedHash(self.size, self._columns, self.options.rows, self.hash_seed(round))

    def compress(self, error: Tensor, round: int, state: Tensors) -> Tensors:
        exact = sparse.top(error, self._h)
        return exact | {"table": kernels.sketch(error.index_fill(0, exact["index"].long(), 0), self.hash(round))}

    def select(self, mean: Tensors, round: int) -> Tensors:
        _, estimates = kernels.top_k(mean["table"], self.hash(round), self.size)
        return sparse.top(mean["sparse"] + estimates, self._k)
