"""Momentum and error feedback around a sparse update (Lin et al. 2018; Stich et al. 2018).

    velocity = momentum * velocity + gradient;  error += velocity;  the update is part of the error

What an update applies is cleared from both, so that stale momentum does not push on. Without error feedback the
rest of the error is dropped too. Unsketched parameters are applied in every round, and keep their momentum.
"""

import math
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from fedsketch.errors import Diverged, FedsketchError
from fedsketch.methods import sparse
from fedsketch.methods.base import Method, Tensors, with_momentum
from fedsketch.methods.worker import WorkerMethod
from fedsketch.privacy.units import TAIL


class ErrorFeedback(Method):
    """A method whose update is sparse. The state's `velocity` and `error` are arranged by the mask."""

    def accumulate(self, gradient: Tensor, state: Tensors) -> Tensor:
        """Returns the error of the compressed coordinates."""
        velocity = with_momentum(state, self.mask.arrange(gradient), self.options.momentum)
        if "error" not in state:
            state["error"] = torch.zeros_like(velocity)
        if not state["error"].add_(velocity).sum().isfinite():  # a top-k or a sign would hide it
            raise Diverged("a gradient is not finite")
        return state["error"][: self.size]

    def take_whole(self, state: Tensors) -> Tensors:
        whole = state["error"][self.size :].clone()
        state["error"][self.size :] = 0
        return {"whole": whole} if self.mask.whole else {}

    def clear(self, index: Tensor, state: Tensors) -> None:
        state["velocity"][index] = 0
        state["error"][index if self.options.error_feedback else slice(None)] = 0

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        return self.mask.join(sparse.dense(broadcast, self.size), broadcast.get("whole"))


class WorkerErrorFeedback(ErrorFeedback, WorkerMethod):
    """Each worker keeps its own momentum and error."""

    is_linear: ClassVar[bool] = False  # whether several workers add up to one that has all their gradients

    @abstractmethod
    def compress(self, error: Tensor, round: int, state: Tensors) -> Tensors:
        """Worker: what it sends of its compressed coordinates."""

    @abstractmethod
    def select(self, mean: Tensors, round: int) -> Tensors:
        """Server: the update of the compressed coordinates."""

    def upload(self, gradient: Tensor, round: int, state: Tensors) -> Tensors:
        error = self.accumulate(gradient, state)
        return self.take_whole(state) | self.compress(error, round, state)

    def decode(self, upload: Tensors) -> Tensors:
        if "index" in upload and not sparse.is_index(upload["index"], self.size):
            raise FedsketchError(f"coordinates must ascend, below {self.size}")
        others = {name: x for name, x in upload.items() if name not in ("index", "value")}
        return others | {"sparse": sparse.dense(upload, self.size)} if "index" in upload else upload

    def norm_limits(self, parts: Tensors, norm: float, round: int) -> dict[str, float]:
        """At worst, nothing has ever been cleared from a worker's error."""
        rounds = round + 1
        limits = dict.fromkeys(parts, norm * rounds * min(rounds, 1 / (1 - self.options.momentum)))
        if "table" in parts:  # each row of a sketch has about the norm of the error
            rows, columns = parts["table"].shape
            limits["table"] *= 2 * math.sqrt(rows) + TAIL / math.sqrt(columns)
        return limits

    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        return self.select(mean, round) | ({"whole": mean["whole"]} if self.mask.whole else {})

    def reset_error(self, broadcast: Tensors, round: int, state: Tensors) -> None:
        self.clear(broadcast["index"][broadcast["value"] != 0], state)
