"""`none`: ordinary DP-SGD with momentum. The table is the gradient."""

from types import MappingProxyType

from torch import Tensor

from fedsketch.methods.base import Method, Tensors, with_momentum
from fedsketch.privacy.traits import SENDS_ITS_TABLE


class Uncompressed(Method):
    traits = SENDS_ITS_TABLE
    takes = MappingProxyType({})

    def hash_seed(self, round: int) -> int:
        return 0

    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        return mean

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        return with_momentum(state, broadcast["table"], self.options.momentum)
