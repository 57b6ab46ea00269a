"""One exchange on the server: who is awaited, what a reply must look like, and the sum of those that pass."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.wire import Kind, Message
from fedsketch.methods.base import Tensors
from fedsketch.privacy.secure_sum import SecureSumServer

_SLACK = 1024  # bytes by which headers may differ
_PIECE = 8192  # a float32 sum of this many squares errs by less than 0.05%


def _form(tensors: Tensors) -> dict[str, tuple[torch.dtype, torch.Size]]:
    return {name: (x.dtype, x.shape) for name, x in tensors.items()}


class Gathering:
    """`receive` returns None for a reply that it has taken, and else why it was dropped, having changed nothing."""

    def __init__(self, kind: Kind, round: int, tag: int, awaited: Iterable[int], largest: int, phase: int = 0) -> None:
        self._about, self._tag, self._largest = (kind, round, phase), tag, largest + _SLACK
        self.awaited, self.heard = set(awaited), set[int]()
        self.bytes = 0

    def receive(self, data: bytes, held: range, device: torch.device) -> str | None:
        """`held` are the clients that the sender may speak for."""
        if len(data) > self._largest:
            return "oversized"
        try:
            message = wire.decode(data, device)
        except FedsketchError:
            return "malformed"
        if (message.kind, message.round, message.phase) != self._about:
            return "stale"
        if message.tag != self._tag:
            return "wrong_hash"
        if message.client not in held or message.client not in self.awaited:
            return "duplicate" if message.client in self.heard else "unasked"
        try:
            if fault := self._add(message):
                return fault
        except (FedsketchError, RuntimeError):
            return "malformed"
        self.awaited.remove(message.client)
        self.heard.add(message.client)
        self.bytes += len(data)
        return None

    def _add(self, message: Message) -> str | None:
        raise NotImplementedError


class Plain(Gathering):
    """Replies have the form of `example`. The sum is in float64, so their order makes no difference.

    `limits` gives the largest norm of each part of a summand, and a longer part is scaled down to it.
    """

    def __init__(
        self,
        example: Message,
        awaited: Iterable[int],
        summand: Callable[[Tensors], Tensors],
        limits: Callable[[Tensors], dict[str, float]],
    ) -> None:
        self.size = len(example.encode())
        super().__init__(example.kind, example.round, example.tag, awaited, self.size)
        self._form, self._summand = _form(example.tensors), summand
        self.total = {name: torch.zeros_like(x, dtype=torch.float64) for name, x in summand(example.tensors).items()}
        self._limits = limits(self.total)
        self.excess: dict[int, float] = {}  # by client: how many times its limit a reply was, if it was scaled down

    def _add(self, message: Message) -> str | None:
        if _form(message.tensors) != self._form:
            return "malformed"
        parts = self._summand(message.tensors)
        if any(x.shape != self.total[name].shape for name, x in parts.items()):
            return "malformed"
        norms = {name: _norm(x, self._limits.get(name, math.inf)) for name, x in parts.items()}
        if not all(map(math.isfinite, norms.values())):
            return "non_finite"
        if excess := {name: norms[name] / limit for name, limit in self._limits.items() if norms[name] > limit}:
            parts = parts | {name: parts[name].double() / times for name, times in excess.items()}
            self.excess[message.client] = max(excess.values())
        for name, x in parts.items():
            total = self.total[name]
            if x.is_cpu and x.dtype == torch.float32:  # torch would first make a float64 copy
                np.add(total.numpy(), x.numpy(), out=total.numpy())
            else:
                total += x
        return None


def _norm(x: Tensor, limit: float) -> float:
    """In float64, unless a quicker sum shows that it is well below `limit`. Finite only if all of `x` is."""
    if x.is_cpu and x.dtype == torch.float32 and x.numel() > _PIECE:
        rough = math.sqrt(sum(float(piece @ piece) for piece in x.flatten().split(_PIECE)))
        if rough < 0.999 * limit:
            return rough
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


class Masked(Gathering):
    """A phase of the secure sum."""

    def __init__(self, summer: SecureSumServer, round: int, tag: int) -> None:
        super().__init__(Kind.SECURE, round, tag, summer.awaited, summer.largest_reply, summer.phase)
        self.summer = summer

    def _add(self, message: Message) -> None:
        self.summer.receive(message.client, {name: x.cpu() for name, x in message.tensors.items()})
