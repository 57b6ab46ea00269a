"""`local-topk`: each worker sends its own top k, and the update is their sum, which grows with the workers."""

from torch import Tensor, nn

from fedsketch.methods import sparse
from fedsketch.methods.base import Options, Tensors, reads
from fedsketch.methods.memory import WorkerMemory
from fedsketch.privacy.traits import Traits


class LocalTopK(WorkerMemory):
    traits = Traits(remembers=True, nonlinear=True, answers=False, steps_locally=False)
    takes = reads(top_k=None, error_feedback=True)

    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__(model, options)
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

    def settle(self, broadcast: Tensors, round: int, state: Tensors) -> None:
        """Each worker has already cleared what it sent."""

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        if "index" in broadcast:
            return super().direction(broadcast, round, state)
        return self.mask.join(broadcast["value"], broadcast.get("whole"))
