"""What a compression method provides. A round calls it in this order:

    worker:  upload   -->  server: summand, request
    worker:  answer   -->  (only if there was a request)
    worker:  settle   <--  server: broadcast
    replica: direction

A method adds no noise, and computes on tables only after noise. Its traits say where that noise must be added.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedsketch.clipping.model import layout_of, trainable
from fedsketch.errors import FedsketchError
from fedsketch.kernels import derive
from fedsketch.methods.mask import Mask
from fedsketch.privacy.traits import Traits
from fedsketch.sketch.factored import FactoredSketch

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Options:
    compression: float = 1
    rows: int = 1
    columns: int | None = None  # of a rotated sketch, in place of what `compression` allows
    top_k: int | None = None
    top_h: int | None = None
    candidates: float = 0  # as a multiple of k
    truncate: int = 0  # if not 0, a worker sketches only its top `truncate` times k
    error_feedback: bool = True
    whole: frozenset[str] = frozenset()  # the parameters that travel uncompressed
    momentum: float = 0
    seed: int = 0
    held: int = 1  # the rounds that share a hash: noise can cancel only within one
    clipped: bool = False  # whether each example's table is clipped


class Method(ABC):
    """State is explicit: a dict that starts empty and belongs to the server, to one worker or to one replica."""

    traits: ClassVar[Traits]
    takes: ClassVar[Mapping[str, Any]]  # the settings that it reads, with its own defaults where it has them
    folds: ClassVar[bool] = False  # whether the table that is clipped and noised is a sketch, or the gradient

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.options = options
        self.mask = Mask({name: p.numel() for name, p in trainable(model).items()}, options.whole)
        self.size = self.mask.compressed  # indices run over these coordinates
        # The arguments of the layout, for the clipper too.
        self.folding: dict[str, Any] = {"compression": 1, "rows": 1}
        if self.folds:
            self.folding = {"compression": options.compression, "rows": options.rows, "whole": options.whole}
        self.layout = layout_of(model, **self.folding)
        self.cells = self.layout.cells  # the length of a client's table

    def hash_seed(self, round: int) -> int:
        """The public seed of this round's hash."""
        return derive(self.options.seed, round // self.options.held)

    def sketch(self, gradients: Tensors, round: int) -> Tensor:
        """The table of a whole gradient, for runs that clip nothing."""
        return FactoredSketch(self.layout, self.hash_seed(round)).sketch(gradients)

    def unsketch(self, table: Tensor, round: int) -> Tensor:
        """The linear estimate of the flat gradient."""
        return flatten(FactoredSketch(self.layout, self.hash_seed(round)).unsketch(table))

    def upload(self, table: Tensor, round: int, state: Tensors) -> Tensors:
        """Worker: its table becomes what it sends, in shapes that do not depend on the values."""
        return {"table": table}

    def summand(self, upload: Tensors) -> Tensors:
        """Server: an upload, in a form that adds up over the workers."""
        return upload

    def request(self, mean: Tensors, round: int) -> Tensor | None:
        """Server: the coordinates to ask for in a second exchange, if there is one."""
        return None

    def answer(self, index: Tensor, state: Tensors) -> Tensor:
        """Worker: its exact values there."""
        raise FedsketchError("received a second request, which this method does not make")

    @abstractmethod
    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        """Server: the noisy mean of the summands becomes what every client is sent.

        After a second exchange `mean` also holds the `requested` coordinates and their `exact` values.
        """

    def settle(self, broadcast: Tensors, round: int, state: Tensors) -> None:  # noqa: B027
        """Worker: forgets what the broadcast has applied."""

    @abstractmethod
    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        """Every replica: a broadcast becomes the flat vector that the weights descend."""

    def budget(self) -> int:
        """The 4-byte values that a message may hold beside the unsketched parameters."""
        allowed = int(self.layout.parameters / self.options.compression)
        if allowed <= self.mask.whole:
            raise FedsketchError(
                f"compression {self.options.compression:g} is too high: it allows {allowed} values a message"
                + (f", and the unsketched parameters take {self.mask.whole}" if self.mask.whole else "")
            )
        return allowed - self.mask.whole

    def top_k(self, share: float = 1, of: int | None = None) -> int:
        """The k that was asked for, or else this share of some cells, by default the budget."""
        k = self.options.top_k or min(max(1, int(share * (of or self.budget()))), self.size)
        if k > self.size:
            raise FedsketchError(f"top-k {k} is more than the {self.size} parameters that are compressed")
        return k


def reads(**defaults: Any) -> Mapping[str, Any]:
    """The `takes` of a method that has a compression and a mask."""
    return {"compression": None, "unsketched": None, "unsketched_below": None, **defaults}


def flatten(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def with_momentum(state: Tensors, step: Tensor, momentum: float) -> Tensor:
    if "velocity" not in state:
        state["velocity"] = torch.zeros_like(step)
    return torch.add(step, state["velocity"], alpha=momentum, out=state["velocity"])
