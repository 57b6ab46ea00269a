"""DP-SGD in one call, on the clipper.

Claim: a step is the Poisson-sampled Gaussian mechanism. The loader samples each example on one rank and collates it
alone, its batch is clipped once, and the optimizer sees no gradient but the unsketched noisy sum of the ranks' tables.
"""

import itertools
import math
import secrets
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fedsketch import kernels
from fedsketch.clipping.batches import Batch, LossFn
from fedsketch.clipping.bounds import Bounds, MaxNorm
from fedsketch.clipping.clipper import Clipped, Clipper
from fedsketch.clipping.model import trainable
from fedsketch.distributed.loader import PoissonLoader, fingerprint
from fedsketch.distributed.ragged import clip_groups
from fedsketch.distributed.ranks import Ranks, noisy_sum, set_grad
from fedsketch.distributed.spending import Spending
from fedsketch.errors import FedsketchError
from fedsketch.privacy.draws import secret_draws
from fedsketch.privacy.randomness import Source, add_noise

_WRAPPERS = {"DistributedDataParallel", "DifferentiallyPrivateDistributedDataParallel", "DataParallel"}
_WRAPPERS |= {"AbstractGradSampleModule", "FullyShardedDataParallel", "FSDPModule"}
_PRIVATE: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def make_private(
    *,
    module: nn.Module,
    optimizer: Optimizer,
    data_loader: DataLoader,
    loss_fn: LossFn,
    max_grad_norm: MaxNorm,
    epochs: int,
    target_delta: float,
    target_epsilon: float | None = None,
    noise_multiplier: float | None = None,
    compression: float = 1,
    microbatch: int | None = None,
) -> "Private":
    """Makes `optimizer` private in place, and gives every rank the weights of rank 0. The ranks trust each other.

        for batch in private.data_loader:
            private.backward(batch)
            optimizer.step()

    Args:
        module: a plain model, on its device.
        data_loader: over the whole data set, in the same order on every rank. Its batch size becomes the
            expected size over all ranks. The model gets each example as `collate_fn` makes it alone.
        loss_fn: `loss_fn(module, batch)` returns one loss for each example.
        max_grad_norm, compression, microbatch: as for `Clipper`.
        epochs: the plan is this many times `len(data_loader)` steps, and a further one is refused.
        target_epsilon: what the whole plan may spend at `target_delta`. Give this or `noise_multiplier`.
    """
    if wrappers := _WRAPPERS & {kind.__name__ for part in module.modules() for kind in type(part).__mro__}:
        raise FedsketchError(f"make_private clips and sums for itself: pass the model without {min(wrappers)}")
    if optimizer in _PRIVATE or hasattr(optimizer, "original_optimizer"):
        raise FedsketchError("the optimizer is private already")
    if not isinstance(epochs, int) or epochs < 1:
        raise FedsketchError(f"epochs must be a whole number of at least 1, not {epochs}")
    clipper = Clipper(module, loss_fn, max_grad_norm, compression=compression, microbatch=microbatch)
    parameters, ranks = trainable(module), Ranks()
    _refuse_strangers(optimizer, parameters)
    bounds = Bounds(max_grad_norm, list(parameters))
    if math.inf in bounds.limits:
        raise FedsketchError("noise protects nothing without a finite max_grad_norm")
    device = next(iter(parameters.values())).device
    loader = PoissonLoader(data_loader, ranks, lambda: spending.steps_left(), device)
    spending: Spending = Spending(loader.rate, epochs * len(loader), target_delta, target_epsilon, noise_multiplier)
    settings = {
        "the model": [(name, p.shape, p.dtype, p.requires_grad) for name, p in module.named_parameters()],
        "compression": float(compression),
        "max_grad_norm": (bounds.limits, bounds.layer_of),
        "the data set or its order": (loader.examples, ranks.size > 1 and fingerprint(data_loader.dataset)),
        "the batch size": loader.batch_size,
        "the number of steps": spending.planned,
        "the noise": spending.multiplier,
    }
    spending.run = ranks.agree(settings, secrets.randbits(62), device)
    spending.follow(optimizer)
    ranks.copy_from_first(itertools.chain(module.parameters(), module.buffers()))
    private = Private(parameters, clipper, math.hypot(*bounds.limits), loader, spending, ranks)
    optimizer.register_step_pre_hook(private._release)
    _PRIVATE.add(optimizer)
    return private


def _refuse_strangers(optimizer: Optimizer, parameters: dict[str, nn.Parameter]) -> None:
    known = set(parameters.values())
    held = (p for group in optimizer.param_groups for p in group["params"])
    if any(p not in known and (p.requires_grad or p.grad is not None) for p in held):
        raise FedsketchError("the optimizer would update a parameter that is not among the module's trainable ones")


class Private:
    """What `make_private` returns."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        clipper: Clipper,
        bound: float,
        loader: PoissonLoader,
        spending: Spending,
        ranks: Ranks,
    ) -> None:
        self._parameters, self._clipper, self._bound = parameters, clipper, bound
        self._loader, self._spending, self._ranks = loader, spending, ranks
        self._clipped: Clipped | None = None

    @property
    def data_loader(self) -> PoissonLoader:
        """This rank's batches for one epoch."""
        return self._loader

    @property
    def noise_multiplier(self) -> float:
        return self._spending.multiplier

    @property
    def steps(self) -> int:
        """How many have been taken."""
        return self._spending.steps

    @property
    def planned_steps(self) -> int:
        return self._spending.planned

    def epsilon(self) -> float:
        """Of the steps so far, at `target_delta`, for adding or removing one example."""
        return self._spending.epsilon()

    def backward(self, batch: Batch) -> None:
        """Clips the batch that `data_loader` served last, on the model's device. `optimizer.step()` does the rest."""
        self._spending.steps_left()
        if self._clipped is not None:
            raise FedsketchError(
                "a second backward before optimizer.step() could count an example twice: "
                "for a larger batch raise batch_size, which is split to fit the memory"
            )
        device = next(iter(self._parameters.values())).device
        groups, seed = self._loader.groups(batch, device), kernels.derive(self._spending.run, self.steps)
        with secret_draws(Source(), device):
            self._clipped = clip_groups(lambda group: self._clipper(group, seed), groups)
        self._loader.mark_used()

    def _release(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Runs before the optimizer's step. A closure runs first, so that its gradients and loss stay out."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None:
            with torch.enable_grad():
                closure()
            args, kwargs = args[:1], {**kwargs, "closure": lambda: None}
        if self._clipped is None:
            raise FedsketchError("call private.backward(batch), in place of loss.backward(), before each step")
        _refuse_strangers(optimizer, self._parameters)
        clipped, self._clipped = self._clipped, None
        self._spending.charge(optimizer)
        deviation = self.noise_multiplier * self._bound
        clipped.table = noisy_sum(self._ranks, clipped.table, lambda total: add_noise(total, deviation, Source()))
        clipped.table /= self._loader.batch_size
        for name, gradient in clipped.grads().items():
            set_grad(self._parameters[name], gradient)
        return args, kwargs
