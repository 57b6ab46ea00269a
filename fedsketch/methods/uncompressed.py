"""`none`: ordinary DP-SGD with momentum. The table is the gradient."""

from types import MappingProxyType

from torch import Tensor

from fedsketch.methods.base import Method, Tensors


class Uncompressed(Method):
    folds = False
    takes = MappingProxyType({})

    def hash_seed(self, round: int) -> int:
        return 0

    def estimate(self, broadcast: Tensors, round: int) -> Tensor:
        return broadcast["table"]
