"""A compression method that works on the noisy mean, and so is sound wherever the noise is added."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from fedsketch.clipping.model import layout_of, trainable
from fedsketch.errors import FedsketchError
from fedsketch.kernels import derive
from fedsketch.methods.mask import Mask
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.sketch.layout import Folding, Layout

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
    hash_rounds: int = 1  # the rounds that share a hash: only within one do tables add up, and can noise cancel
    clipped: bool = False  # whether each unit's sketch is clipped


def reads(**defaults: Any) -> Mapping[str, Any]:
    """The `takes` of a method that has a compression and a mask."""
    return {"compression": None, "unsketched": None, "unsketched_below": None, **defaults}


class Method:
    """Clients upload their sums of clipped sketches as they are. The method sees the mean of those after its noise.

    In each round the server calls `broadcast`, and then every process calls `estimate` on the result. As it stands,
    this class broadcasts the mean sketch and estimates the gradient linearly. A `state` is a dict of tensors that
    starts empty and is kept in checkpoints; a method keeps nothing else that changes.
    """

    folds: ClassVar[bool] = True  # whether each gradient is sketched before it is clipped, or left whole
    takes: ClassVar[Mapping[str, Any]] = reads(rows=1, top_k=None)  # the settings that it reads, and their defaults
    lr_factors: ClassVar[tuple[float, float]] = (1.0, 1.0)  # on the default learning rate, with clipping and without
    normalises: ClassVar[bool] = False  # whether its estimates have size 1, whatever the gradient's

    # `bind` sets these before it calls `setup`.
    options: Options
    mask: Mask
    parameters: int  # the length of a flat gradient
    size: int  # the parameters that are compressed
    folding: Folding
    layout: Layout
    cells: int  # the length of a client's sketch

    def setup(self) -> None:
        """Called once for a model, when `parameters`, `cells` and `top_k` can be read."""

    def hash_seed(self, round: int) -> int:
        """The public seed of this round's hash."""
        return derive(self.options.seed, round // self.options.hash_rounds)

    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        """Server: what every client is sent. `mean["table"]` is the noisy mean of the sketches."""
        return mean

    def estimate(self, broadcast: Tensors, round: int) -> Tensor:
        """Every process: the flat gradient that a broadcast stands for."""
        return self.unsketch(broadcast["table"], round)

    def unsketch(self, table: Tensor, round: int) -> Tensor:
        """The unbiased linear estimate of the flat gradient from a sketch of this round."""
        return flatten(FactoredSketch(self.layout, self.hash_seed(round)).unsketch(table))

    def top_k(self, share: float = 1, of: int | None = None) -> int:
        """The run's top-k if it has one. Otherwise this share of the 4-byte values that its compression allows."""
        k = self.options.top_k or min(max(1, int(share * (of or self.budget()))), self.size)
        if k > self.size:
            raise FedsketchError(f"top-k {k} is more than the {self.size} parameters that are compressed")
        return k

    # The rest is private.

    @classmethod
    def broadcasts_sketch(cls, top_k: int | None) -> bool:
        """Whether uploads and broadcasts are both sketches, so that fewer bits buy more cells."""
        return cls.folds and cls.broadcast is Method.broadcast

    @classmethod
    def is_linear_in_tables(cls, top_k: int | None) -> bool:
        """Whether the model may be kept as its first weights plus a table for each hash.

        That needs the broadcast to be one `table`, and `direction` to be its `estimate` with plain momentum. The
        estimate must be linear, be the same for all the `options.hash_rounds` rounds of a hash, and not depend on the
        weights.
        """
        return False

    def sketch(self, gradients: Tensors, round: int) -> Tensor:
        """The sketch of a whole gradient. Only runs that have no privacy and clip nothing call it."""
        return FactoredSketch(self.layout, self.hash_seed(round)).sketch(gradients)

    def direction(self, broadcast: Tensors, round: int, state: Tensors) -> Tensor:
        """What the optimizer is given. A method that has applied the momentum before its broadcast overrides this."""
        return with_momentum(state, self.estimate(broadcast, round), self.options.momentum)

    def budget(self) -> int:
        """The 4-byte values that a message may hold beside the unsketched parameters."""
        allowed = int(self.layout.parameters / self.options.compression)
        if allowed <= self.mask.whole:
            raise FedsketchError(
                f"compression {self.options.compression:g} is too high: it allows {allowed} values a message"
                + (f", and the unsketched parameters take {self.mask.whole}" if self.mask.whole else "")
            )
        return allowed - self.mask.whole


M = TypeVar("M", bound=Method)


def bind(method: M, model: nn.Module, options: Options) -> M:
    """A copy of `method` for one model. It learns the model's shapes and never gets the model, which sees examples."""
    method = copy.deepcopy(method)
    method.options, method.mask = options, Mask({n: p.numel() for n, p in trainable(model).items()}, options.whole)
    method.folding = Folding(options.compression, options.rows, options.whole) if method.folds else Folding()
    method.layout = layout_of(model, *method.folding)
    method.parameters, method.size, method.cells = method.layout.parameters, method.mask.compressed, method.layout.cells
    method.setup()
    return method


def flatten(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def with_momentum(state: Tensors, step: Tensor, momentum: float) -> Tensor:
    if "velocity" not in state:
        state["velocity"] = torch.zeros_like(step)
    return torch.add(step, state["velocity"], alpha=momentum, out=state["velocity"])
