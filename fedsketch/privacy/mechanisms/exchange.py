"""One exchange on the server: who is awaited, what a reply must look like, and the sum of those that pass."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Limits = Callable[[Tensors], dict[str, float]]
_PIECE = 8192  # a float32 sum of this many squares errs by less than 0.05%


class Exchange(ABC):
    """The server calls the `members`, and gives each reply that arrives in time to `add`."""

    def __init__(self, topic: str, members: Iterable[int], example: Tensors, phase: int = 0) -> None:
        self.topic, self.phase, self.members = topic, phase, list(members)
        self.example = example  # every reply has its form
        self.awaited, self.heard = set(self.members), set[int]()
        self.excess: dict[int, float] = {}  # by client: how many times its limit a reply was, if it was scaled down

    def requests(self, held: range) -> dict[int, Tensors]:
        """What a node with these clients is sent, by client, unless this is the round's first exchange."""
        return {}

    @abstractmethod
    def add(self, client: int, reply: Tensors) -> str | None:
        """None for a reply that is taken. Otherwise it says why not, or raises, and has changed nothing."""


T = TypeVar("T")
# A generator of exchanges. When one is over, it is sent the number of clients whose nodes replied, members or not.
Steps: TypeAlias = Generator[Exchange, int, T]


class PlainSum(Exchange):
    """Sums decoded replies in float64, so that their order makes no difference.

    `limits` gives the largest norm of each part of a decoded reply, and a longer part is scaled down to it. Before the
    server's noise this keeps the sensitivity: the ball is fixed, and a projection onto it widens no distance. Dropping
    the reply would not. A dithered sketch is projected only after its dither is subtracted. It is then the sketch plus
    an error whose distribution does not depend on it, and for each value of that error neighbours still differ by at
    most the clip norm.

    `decoded` is the example, decoded, if that is at hand.
    """

    def __init__(
        self,
        topic: str,
        members: Iterable[int],
        example: Tensors,
        decode: Callable[[Tensors], Tensors],
        limits: Limits,
        request: Tensors | None = None,
        decoded: Tensors | None = None,
    ) -> None:
        super().__init__(topic, members, example)
        self._form, self._decode, self._request = _form(example), decode, request
        decoded = decoded or decode(example)
        self._total = {name: torch.zeros_like(x, dtype=torch.float64) for name, x in decoded.items()}
        self._limits = limits(self._total)

    def requests(self, held: range) -> dict[int, Tensors]:
        return {0: self._request} if self._request else {}

    def add(self, client: int, reply: Tensors) -> str | None:
        if _form(reply) != self._form:
            return "malformed"
        parts = self._decode(reply)
        if any(x.shape != self._total[name].shape for name, x in parts.items()):
            return "malformed"
        norms = {name: _norm(x, self._limits.get(name, math.inf)) for name, x in parts.items()}
        if not all(map(math.isfinite, norms.values())):
            return "non_finite"
        if excess := {name: norms[name] / limit for name, limit in self._limits.items() if norms[name] > limit}:
            parts = parts | {name: parts[name].double() / times for name, times in excess.items()}
            self.excess[client] = max(excess.values())
        self._take(parts, reply)
        return None

    def _take(self, parts: Tensors, reply: Tensors) -> None:
        for name, x in parts.items():
            total = self._total[name]
            if x.is_cpu and x.dtype == torch.float32:  # torch would first make a float64 copy
                np.add(total.numpy(), x.numpy(), out=total.numpy())
            else:
                total += x

    @property
    def total(self) -> Tensors:
        return self._total


def _form(tensors: Tensors) -> dict[str, tuple[torch.dtype, torch.Size]]:
    return {name: (x.dtype, x.shape) for name, x in tensors.items()}


def _norm(x: Tensor, limit: float) -> float:
    """In float64, unless a quicker sum shows that it is well below `limit`. Finite only if all of `x` is."""
    if x.is_cpu and x.dtype == torch.float32 and x.numel() > _PIECE:
        rough = math.sqrt(sum(float(piece @ piece) for piece in x.flatten().split(_PIECE)))
        if rough < 0.999 * limit:
            return rough
    return float(torch.linalg.vector_norm(x if x.is_floating_point() else x.double(), dtype=torch.float64))
