"""`fresh`: a new hash each round, so that the errors of linear unsketching average out.

The broadcast is the noisy table itself, and each replica decodes it and keeps the momentum. With a k the server
does that, and broadcasts the top k of its error. For sampled clients a hash is held for some rounds.
"""

from torch import Tensor

from fedsketch.methods import sparse
from fedsketch.methods.base import Method, Tensors, reads
from fedsketch.methods.error_feedback import ErrorFeedback


class Fresh(ErrorFeedback):
    takes = reads(rows=1, top_k=None, error_feedback=None)

    @classmethod
    def broadcasts_sketch(cls, top_k: int | None) -> bool:
        return not top_k

    @classmethod
    def is_linear_in_tables(cls, top_k: int | None) -> bool:
        return not top_k

    def setup(self) -> None:
        self._k = self.top_k() if self.options.top_k else None

    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        if self._k is None:
            return mean
        update = sparse.top(self.accumulate(self.unsketch(mean["table"], round), state), self._k)
        update |= self.take_whole(state)
        # The momentum stays: it is what averages the errors of the hashes.
        state["error"][update["index"] if self.options.error_feedback else slice(None)] = 0
        return update

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        return (ErrorFeedback if self._k else Method).direction(self, broadcast, round, state)
