"""An optimizer like Adam that divides by the gradient's deviation from its running mean. From the checkout's root:

    fedsketch run --optimizer examples.adabelief:AdaBelief

From Python, `optimizer=AdaBelief(beta2=0.99)` gives it other arguments.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch.optim import Optimizer


@dataclass
class AdaBelief(Optimizer):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    normalises = True  # so the run has no other momentum by default, and gets Adam's learning rate

    def step(self, weights: Tensor, gradient: Tensor, lr: float, state: dict[str, Tensor]) -> None:
        if not state:
            state.update(mean=torch.zeros_like(gradient), variance=torch.zeros_like(gradient), steps=torch.tensor(0))
        steps = int(state["steps"].add_(1))
        state["mean"].lerp_(gradient, 1 - self.beta1)
        state["variance"].lerp_((gradient - state["mean"]).square(), 1 - self.beta2)
        mean, variance = state["mean"] / (1 - self.beta1**steps), state["variance"] / (1 - self.beta2**steps)
        weights -= lr * mean / (variance.sqrt() + self.eps)
