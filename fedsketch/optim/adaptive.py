"""Optimizers that scale each coordinate by its own history (FedAdam and FedYogi; Reddi et al. 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch.optim.base import Optimizer


@dataclass(frozen=True)
class Adam(Optimizer):
    """`torch.optim.Adam`, with `tau` for its `eps`."""

    beta1: float = 0.9
    beta2: float = 0.999
    tau: float = 1e-8

    normalises = True

    def step(self, weights: Tensor, gradient: Tensor, lr: float, state: dict[str, Tensor]) -> None:
        mean, square = _moments(state, gradient)
        state["steps"] = state.get("steps", torch.tensor(0)) + 1
        steps = int(state["steps"])
        mean.lerp_(gradient, 1 - self.beta1)
        square.mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        scale = (square / (1 - self.beta2**steps)).sqrt_().add_(self.tau)
        weights.addcdiv_(mean, scale, value=-lr / (1 - self.beta1**steps))


@dataclass(frozen=True)
class Yogi(Adam):
    """Flower's FedYogi: the second moment moves by a bounded amount in a round, and no bias is corrected."""

    beta2: float = 0.99

    def step(self, weights: Tensor, gradient: Tensor, lr: float, state: dict[str, Tensor]) -> None:
        mean, square = _moments(state, gradient)
        mean.lerp_(gradient, 1 - self.beta1)
        latest = gradient.square()
        square.addcmul_(latest, (latest - square).sign_(), value=1 - self.beta2)
        weights.addcdiv_(mean, square.sqrt().add_(self.tau), value=-lr)


def _moments(state: dict[str, Tensor], gradient: Tensor) -> tuple[Tensor, Tensor]:
    if not state:
        state.update(mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    return state["mean"], state["square"]
