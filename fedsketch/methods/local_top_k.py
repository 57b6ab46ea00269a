"""`local-topk`: each worker sends its own top k, and the update is their sum, which grows with the workers."""

from torch import Tensor

from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors, reads
from fedsketch.methods.error_feedback import WorkerErrorFeedback


class LocalTopK(WorkerErrorFeedback):
    takes = reads(top_k=None, error_feedback=True)
    lr_factors = (3.0, 2.0)

    def setup(self) -> None:
        self._k = self.top_k(0.5)

    def compress(self, error: Tensor, round: int, state: Tensors) -> Tensors:
        sent = sparse.top(error, self._k)
        self.clear(sent["index"], state)
        return sent

    def select(self, mean: Tensors, round: int) -> Tensors:
        index = mean["sparse"].nonzero()[:, 0]
        if 2 * len(index) >= self.size:
            return {"value": mean["sparse"]}
        return sparse.pairs(index, mean["sparse"][index], self.size)

    def reset_error(self, broadcast: Tensors, round: int, state: Tensors) -> None:
        """Each worker has already cleared what it sent."""

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        if "index" in broadcast:
            return super().direction(broadcast, round, state)
        return self.mask.join(broadcast["value"], broadcast.get("whole"))
