"""`none`: ordinary DP-SGD with momentum. The table is the gradient."""

from torch import Tensor

from fedsketch.methods.base import Method, Tensors, with_momentum


class Uncompressed(Method):
    def hash_seed(self, round: int) -> int:
        return 0

    def broadcast(self, table: Tensor, state: Tensors) -> Tensors:
        return {"table": table}

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        return with_momentum(state, broadcast["table"], self.options.momentum)
