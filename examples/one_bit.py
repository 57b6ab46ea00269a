"""A compression method that broadcasts one bit for each cell of the sketch. From the root of the checkout:

    fedsketch run --method examples.one_bit:OneBit

It works only on the noisy mean, so it is a `Method`, and runs under server, worker and shared noise.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fedsketch.methods import Method


class OneBit(Method):
    def broadcast(self, mean: dict[str, Tensor], round: int, state: dict[str, Tensor]) -> dict[str, Tensor]:
        table = mean["table"]
        signs = torch.from_numpy(np.packbits((table > 0).numpy(force=True))).to(table.device)
        # With this scale, the sign of a small signal in Gaussian noise is an unbiased estimate of the signal.
        return {"signs": signs, "scale": table.abs().mean(0, keepdim=True) * math.pi / 2}

    def estimate(self, broadcast: dict[str, Tensor], round: int) -> Tensor:
        scale = broadcast["scale"]
        bits = torch.from_numpy(np.unpackbits(broadcast["signs"].numpy(force=True), count=self.cells)).to(scale)
        return self.unsketch((2 * bits - 1) * scale, round)
