"""What a compression method provides. It sees tables only after noise, and adds none itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsketch.clipping.model import layout_of
from fedsketch.sketch.factored import FactoredSketch

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Options:
    compression: float
    rows: int
    top_k: int | None
    momentum: float
    seed: int
    clipped: bool  # whether each example's table is clipped


def flatten(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


class Method(ABC):
    """State is explicit: a dict that starts empty and belongs to the server or to one replica."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.options = options
        self.layout = layout_of(model, options.compression, options.rows)
        self.cells = self.layout.cells  # the length of a client's table

    @abstractmethod
    def hash_seed(self, round: int) -> int:
        """The public seed of this round's hash."""

    def sketch(self, gradients: Tensors, round: int) -> Tensor:
        """The table of a whole gradient, for runs that clip nothing."""
        return FactoredSketch(self.layout, self.hash_seed(round)).sketch(gradients)

    @abstractmethod
    def broadcast(self, table: Tensor, state: Tensors) -> Tensors:
        """Server: the noisy mean table becomes what every client is sent."""

    @abstractmethod
    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        """Every replica: a broadcast becomes the flat vector that the weights descend."""


def with_momentum(state: Tensors, step: Tensor, momentum: float) -> Tensor:
    if "velocity" not in state:
        state["velocity"] = torch.zeros_like(step)
    return torch.add(step, state["velocity"], alpha=momentum, out=state["velocity"])
