"""A private sum that a task needs besides its gradients: a histogram, a second moment, a table of scores."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from fedsketch.clipping.batches import Batch

Tensors = dict[str, Tensor]


class Statistic(ABC):
    """One stage of a run. Every client sums over all its units, once, and the run's mechanism adds the noise.

    The model is public. A statistic reads from it what earlier stages have found, and keeps no state of its own.
    """

    name: str  # of the stage, in the plan, the summary and the report
    share: float = 0.0  # before training: its part of the run's budget, in units of 1 / noise multiplier squared

    @abstractmethod
    def cells(self, model: nn.Module) -> int:
        """The length of the sum. It may depend on the results of earlier stages."""

    def most_cells(self, model: nn.Module) -> int:
        """The most that `cells` can be after any honest results of earlier stages, for a forecast."""
        return self.cells(model)

    @abstractmethod
    def bounded_sum(self, model: nn.Module, batch: Batch, units: Tensor) -> Tensor:
        """Client: a float64 vector that adding or removing one unit moves by at most 1, in L2 norm.

        `units` numbers each row's unit, from 0. The bound must hold, and nothing may raise, for any rows and for any
        values in the model, since the server chooses those (docs/privacy.md).
        """

    @abstractmethod
    def finish(self, model: nn.Module, total: Tensor, deviation: float) -> Tensors:
        """Server: the stage's public result, from the sum over all clients. Each cell has noise of `deviation`."""

    def apply(self, model: nn.Module, result: Tensors) -> None:  # noqa: B027
        """Server and clients: stores the result in the model's buffers, for later stages and for training."""
