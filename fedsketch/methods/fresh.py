"""`fresh`: a new hash each round, so that the errors of linear unsketching average out.

The broadcast is the noisy table itself. Each replica decodes it and keeps the momentum.
"""

from torch import Tensor

from fedsketch.kernels import derive
from fedsketch.methods.base import Method, Tensors, flatten, with_momentum
from fedsketch.sketch.factored import FactoredSketch


class Fresh(Method):
    def hash_seed(self, round: int) -> int:
        return derive(self.options.seed, round)

    def broadcast(self, table: Tensor, state: Tensors) -> Tensors:
        return {"table": table}

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        estimate = FactoredSketch(self.layout, self.hash_seed(round)).unsketch(broadcast["table"])
        return with_momentum(state, flatten(estimate), self.options.momentum)
