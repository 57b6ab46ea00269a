"""`fetchsgd` (Rothchild et al. 2020): one hash, momentum and error feedback as sketches, a k-sparse update.

Rows are factored hashes when each example's table must be clipped, and rotated hashes otherwise.
"""

import torch
from torch import Tensor, nn

from fedsketch import kernels
from fedsketch.errors import FedsketchError
from fedsketch.methods.base import Method, Options, Tensors, flatten, with_momentum
from fedsketch.sketch.factored import FactoredSketch


class FetchSGD(Method):
    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__(model, options)
        size, columns = self.layout.parameters, self.layout.columns
        self._factored = FactoredSketch(self.layout, self.hash_seed(0))
        self._rotated = kernels.RotatedHash(size, columns, options.rows, self.hash_seed(0))
        # A coordinate costs the broadcast two cells, so by default it is a little smaller than an upload.
        self._k = options.top_k or max(1, int(0.4 * self.cells))
        if self._k > size:
            raise FedsketchError(f"top-k {self._k} is more than the model's {size} parameters")

    def hash_seed(self, round: int) -> int:
        return kernels.derive(self.options.seed, 0)

    def sketch(self, gradients: Tensors, round: int) -> Tensor:
        return kernels.sketch(flatten(gradients), self._rotated).flatten()

    def _recover(self, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The top k coordinates, their estimates, and the cells that they land in."""
        if self.options.clipped:
            estimates = self._factored.medians(error)
            index = kernels.largest(estimates, self._k)
            return index, estimates[index], self._factored.touched(index)
        hash = self._rotated
        index, value = kernels.top_k(error.view(hash.rows, -1), hash, self._k)
        return (
            index,
            value,
            torch.cat([row * hash.columns + hash.locate(row, index)[0] for row in range(hash.rows)]),
        )

    def broadcast(self, table: Tensor, state: Tensors) -> Tensors:
        velocity = with_momentum(state, table, self.options.momentum)
        error = state.setdefault("error", torch.zeros_like(table)).add_(velocity)
        index, value, touched = self._recover(error)
        # Subtracting the sketched update diverges in practice, so its cells are cleared instead.
        error[touched] = 0
        velocity[touched] = 0
        return {"index": index.int() if self.layout.parameters < 2**31 else index, "value": value}

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        value = broadcast["value"]
        return value.new_zeros(self.layout.parameters).index_copy_(0, broadcast["index"].long(), value)
