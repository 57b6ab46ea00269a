"""What an optimizer provides, and the plain one."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor


class Optimizer(ABC):
    """Turns a round's noisy gradient into a step.

    The server and every client take the same step on their own copy of the weights, so that only the compressed
    gradient is broadcast. A step must therefore be a function of its arguments alone, with no random draws.
    """

    normalises: ClassVar[bool] = False  # whether a step moves each weight by about `lr`, whatever the gradient's size

    @abstractmethod
    def step(self, weights: Tensor, gradient: Tensor, lr: float, state: dict[str, Tensor]) -> None:
        """Changes the flat `weights` in place, and leaves `gradient` as it is.

        `gradient` already has the run's momentum, and `lr` its schedule. `state` starts empty and is checkpointed.
        """


class SGD(Optimizer):
    def step(self, weights: Tensor, gradient: Tensor, lr: float, state: dict[str, Tensor]) -> None:
        weights.sub_(gradient, alpha=lr)
