"""`fetchsgd` (Rothchild et al. 2020): one hash, momentum and error feedback as sketches, a k-sparse update.

Rows are factored hashes when each example's table must be clipped, and rotated hashes otherwise. Either table
begins with the unsketched parameters, which are applied in every round.
"""

import torch
from torch import Tensor

from fedsketch import kernels
from fedsketch.methods import sparse
from fedsketch.methods.base import Method, Tensors, flatten, reads, with_momentum
from fedsketch.sketch.factored import FactoredSketch


class FetchSGD(Method):
    takes = reads(rows=5, top_k=None, error_feedback=True)
    lr_factors = (8.0, 8.0)

    def setup(self) -> None:
        self._factored = FactoredSketch(self.layout, self.hash_seed(0))
        self._rotated = kernels.RotatedHash(self.size, self.layout.columns, self.options.rows, self.hash_seed(0))
        # A coordinate costs the broadcast two cells, so by default it is a little smaller than an upload.
        self._k = self.top_k(0.4, of=self.cells - self.mask.whole)

    def hash_seed(self, round: int) -> int:
        return kernels.derive(self.options.seed, 0)

    def sketch(self, gradients: Tensors, round: int) -> Tensor:
        gradient = self.mask.arrange(flatten(gradients))
        return torch.cat([gradient[self.size :], kernels.sketch(gradient[: self.size], self._rotated).flatten()])

    def _recover(self, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The top k coordinates, their estimates, and the cells that they land in."""
        if self.options.clipped:
            estimates = self.mask.arrange(self._factored.medians(error))[: self.size]
            index = kernels.largest(estimates, self._k)
            return index, estimates[index], self._factored.touched(self.mask.in_model(index))
        hash, first = self._rotated, self.mask.whole
        index, value = kernels.top_k(error[first:].view(hash.rows, -1), hash, self._k)
        cells = [first + row * hash.columns + hash.locate(row, index)[0] for row in range(hash.rows)]
        return index, value, torch.cat(cells)

    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        table = mean["table"]
        velocity = with_momentum(state, table, self.options.momentum)
        error = state.setdefault("error", torch.zeros_like(table)).add_(velocity)
        index, value, touched = self._recover(error)
        # Subtracting the sketched update diverges in practice, so its cells are cleared instead.
        error[touched if self.options.error_feedback else slice(None)] = 0
        velocity[touched] = 0
        error[: self.mask.whole] = 0
        whole = {"whole": velocity[: self.mask.whole].clone()} if self.mask.whole else {}
        return sparse.pairs(index, value, self.size) | whole

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        return self.mask.join(sparse.dense(broadcast, self.size), broadcast.get("whole"))
