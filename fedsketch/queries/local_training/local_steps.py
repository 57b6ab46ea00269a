"""What every client of a cohort does, and which examples it uses at each step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn

Client = tuple[int, Batch]  # a public seed, and the data


@dataclass(frozen=True)
class LocalSteps:
    model: nn.Module
    loss_fn: LossFn
    steps: int
    batch_size: int | None
    microbatch: int  # the most examples of one client in a pass
    proximal: float = 0.0  # a step descends the loss plus proximal / 2 * ||w - w0||², as in FedProx

    def width(self, size: int) -> int:
        """The examples in each minibatch of a client that has `size`."""
        return min(size, self.batch_size or size)

    def decay(self, lr: float) -> float:
        """The factor by which the proximal term shrinks the sum of a client's gradients at each step.

        The weights are w0 - lr * sum, so that term's gradient is -proximal * lr * sum.
        """
        return 1 - lr * self.proximal

    def minibatches(self, seed: int, size: int) -> Tensor:
        """(steps, width) indices. Each epoch is a new shuffle, less what would not fill a minibatch."""
        width = self.width(size)
        if width == size:
            return torch.arange(size).expand(self.steps, size)
        random, each = np.random.default_rng(seed % 2**64), size // width
        epochs = [random.permutation(size)[: each * width] for _ in range(0, self.steps, each)]
        return torch.from_numpy(np.concatenate(epochs)).view(-1, width)[: self.steps]
