"""A compression method that works on each client's own gradient, and so needs worker noise."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.methods.base import Method, Tensors, flatten


class WorkerMethod(Method, ABC):
    """Each client's sum gets its whole noise first, and the method then makes the upload from it. A round calls:

        client:  upload       -->  server: decode each upload, and request
        client:  answer       -->  (only if there was a request)
        client:  reset_error  <--  server: broadcast
        every process: estimate

    A client's `state` is its own, and may hold up to four times the model's bytes.
    """

    folds: ClassVar[bool] = False
    takes: ClassVar[Mapping[str, Any]] = {"compression": None, "top_k": None}

    @abstractmethod
    def upload(self, gradient: Tensor, round: int, state: Tensors) -> Tensors:
        """Client: what it sends of its noisy, flat sum of gradients. Types and shapes must not depend on the values."""

    def decode(self, upload: Tensors) -> Tensors:
        """Server: an upload, in a form that adds up over the clients."""
        return upload

    def request(self, mean: Tensors, round: int) -> Tensor | None:
        """Server: the ascending coordinates to ask for in a second exchange, if there is one.

        The `mean` that `broadcast` gets then also holds the `requested` coordinates and their `exact` values.
        """
        return None

    def answer(self, index: Tensor, state: Tensors) -> Tensor:
        """Client: its values at those coordinates."""
        raise FedsketchError("received a second request, which this method does not make")

    def reset_error(self, broadcast: Tensors, round: int, state: Tensors) -> None:
        """Client: forgets what the broadcast has applied."""

    def norm_limits(self, parts: Tensors, norm: float, round: int) -> dict[str, float]:
        """Server: the largest norms of an honest client's decoded `parts`, if no gradient's exceeds `norm`."""
        return {}

    def sketch(self, gradients: Tensors, round: int) -> Tensor:
        return super().sketch(gradients, round) if self.folds else flatten(gradients)
