"""`true-topk`: whole gradients go up, and the exact top k of the error comes down. Sketches aim to match it.

Every worker would clear the same coordinates, so the server keeps the sum of their memories, after its noise.
"""

from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors, reads
from fedsketch.methods.error_feedback import ErrorFeedback


class TrueTopK(ErrorFeedback):
    takes = reads(top_k=None, error_feedback=True)
    folds = False
    lr_factors = (3.0, 2.0)

    def setup(self) -> None:
        self._k = self.top_k(0.5)

    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        update = sparse.top(self.accumulate(mean["table"], state), self._k) | self.take_whole(state)
        self.clear(update["index"], state)
        return update
