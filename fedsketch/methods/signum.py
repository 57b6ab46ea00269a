"""`signum` (Bernstein et al. 2019): workers send the sign of their momentum, and the majority's sign comes back."""

from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch import kernels
from fedsketch.methods.base import Tensors
from fedsketch.methods.error_feedback import WorkerErrorFeedback


def _places(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


class Signum(WorkerErrorFeedback):
    takes = MappingProxyType({})
    normalises = True

    def _bits(self, x: Tensor, round: int) -> Tensor:
        """A bit cannot say zero, so a public coin decides zeros and tied votes: a fixed choice would drift."""
        hash = kernels.RotatedHash(self.size, min(self.size, 1024), 1, self.hash_seed(round))
        positive = torch.where(x == 0, kernels.unsketch(x.new_ones(1, hash.columns), hash), x) > 0
        return (F.pad(positive, (0, -self.size % 8)).view(-1, 8) * _places(x.device)).sum(1, dtype=torch.uint8)

    def _signs(self, bits: Tensor) -> Tensor:
        return (bits[:, None] & _places(bits.device)).flatten()[: self.size].bool().float().mul_(2).sub_(1)

    def compress(self, error: Tensor, round: int, state: Tensors) -> Tensors:
        return {"signs": self._bits(error, round)}

    def decode(self, upload: Tensors) -> Tensors:
        return upload | {"signs": self._signs(upload["signs"])}

    def norm_limits(self, parts: Tensors, norm: float, round: int) -> dict[str, float]:
        limits = super().norm_limits(parts, norm, round)
        return {name: limit for name, limit in limits.items() if name != "signs"}  # signs have one size

    def select(self, mean: Tensors, round: int) -> Tensors:
        return {"signs": self._bits(mean["signs"], round)}

    def reset_error(self, broadcast: Tensors, round: int, state: Tensors) -> None:
        state["error"].zero_()

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        return self.mask.join(self._signs(broadcast["signs"]), broadcast.get("whole"))
