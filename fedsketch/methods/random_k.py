"""`random-k`: all workers send the same k coordinates. These follow from the public seed, so no indices travel."""

import math

import torch
from torch import Tensor

from fedsketch.kernels import derive
from fedsketch.methods.base import Tensors, reads
from fedsketch.methods.error_feedback import WorkerErrorFeedback


class RandomK(WorkerErrorFeedback):
    takes = reads(top_k=None, error_feedback=True)
    is_linear = True
    lr_factors = (2.0, 0.5)

    def setup(self) -> None:
        self._k = self.top_k()

    def chosen(self, round: int, device: torch.device) -> Tensor:
        """k steps of a random stride from a random start: all distinct, and each coordinate equally likely."""
        seed = self.hash_seed(round)
        start, stride = derive(seed, 0) % self.size, derive(seed, 1) % min(self.size, 2**62 // self._k)
        while math.gcd(stride, self.size) != 1:
            stride += 1
        return (start + stride * torch.arange(self._k, device=device)) % self.size

    def compress(self, error: Tensor, round: int, state: Tensors) -> Tensors:
        return {"value": error[self.chosen(round, error.device)]}

    def select(self, mean: Tensors, round: int) -> Tensors:
        return {"value": mean["value"]}

    def reset_error(self, broadcast: Tensors, round: int, state: Tensors) -> None:
        self.clear(self.chosen(round, broadcast["value"].device), state)

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        return super().direction(broadcast | {"index": self.chosen(round, broadcast["value"].device)}, round, state)
