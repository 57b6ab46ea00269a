"""Public inputs on which a model shows where its gradients lie. An aimed sketch takes its bases from them."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from fedsketch.clipping.batches import Batch


class Probe(ABC):
    """No method of it may read a client's data, and none gets any."""

    @abstractmethod
    def draw(self, model: nn.Module, seed: int) -> dict[str, Tensor]:
        """Server: the few bytes that every node is sent. Whatever rounding could decide is decided here."""

    @abstractmethod
    def examples(self, model: nn.Module, drawn: dict[str, Tensor], seed: int) -> Batch:
        """Every process: the same examples from the same bytes. It refuses bytes that `draw` cannot have given."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """One for each of those examples. The second moment of its gradient stands for the task's curvature."""
