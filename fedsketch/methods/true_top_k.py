"""`true-topk`: whole gradients go up, and the exact top k of the error comes down. Sketches aim to match it.

Every worker would clear the same coordinates, so the server keeps the sum of their memories, after its noise.
"""

from torch import nn

from fedsketch.methods import sparse
from fedsketch.methods.base import Options, Tensors, reads
from fedsketch.methods.memory import Memory
from fedsketch.privacy.traits import SENDS_ITS_TABLE


class TrueTopK(Memory):
    traits = SENDS_ITS_TABLE
    takes = reads(top_k=None, error_feedback=True)

    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__(model, options)
        self._k = self.top_k(0.5)

    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        update = sparse.top(self.accumulate(mean["table"], state), self._k) | self.take_whole(state)
        self.clear(update["index"], state)
        return update
