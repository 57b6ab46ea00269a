"""`fresh`: a new hash each round, so that the errors of linear unsketching average out.

The broadcast is the noisy table itself, and each replica decodes it and keeps the momentum. With a k the server
does that, and broadcasts the top k of its error.
"""

from torch import Tensor, nn

from fedsketch.methods import sparse
from fedsketch.methods.base import Options, Tensors, reads, with_momentum
from fedsketch.methods.memory import Memory
from fedsketch.privacy.traits import SENDS_ITS_TABLE


class Fresh(Memory):
    traits = SENDS_ITS_TABLE
    takes = reads(rows=1, top_k=None, error_feedback=None)
    folds = True

    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__(model, options)
        self._k = self.top_k() if options.top_k else None

    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        if self._k is None:
            return mean
        update = sparse.top(self.accumulate(self.unsketch(mean["table"], round), state), self._k)
        update |= self.take_whole(state)
        # The momentum stays: it is what averages the errors of the hashes.
        state["error"][update["index"] if self.options.error_feedback else slice(None)] = 0
        return update

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        if self._k is not None:
            return super().direction(broadcast, round, state)
        return with_momentum(state, self.unsketch(broadcast["table"], round), self.options.momentum)
