"""DP-SGD in one call, on the clipper.

Claim: a step is the Poisson-sampled Gaussian mechanism. The loader samples each example on one rank and collates it
alone, its batch is clipped once, and the optimizer sees no gradient but the unsketched noisy sum of the ranks' tables.
"""

import itertools
import math
import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fedsketch import kernels
from fedsketch.clipping.batches import Batch, LossFn
from fedsketch.clipping.bounds import Bounds, MaxNorm
from fedsketch.clipping.clipper import Clipped, Clipper
from fedsketch.clipping.generators import own_generators
from fedsketch.clipping.model import trainable
from fedsketch.clipping.state import SteppedState
from fedsketch.distributed import accelerated
from fedsketch.distributed.loader import PoissonLoader, fingerprint
from fedsketch.distributed.ragged import clip_groups
from fedsketch.distributed.ranks import Ranks, noisy_sum, set_grad
from fedsketch.distributed.scaling import Scaling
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
        module: a plain model, on its device. It, the optimizer and the loader may have been prepared by Accelerate.
        data_loader: over the whole data set, in the same order on every rank. Its batch size becomes the
            expected size over all ranks. The model gets each example as `collate_fn` makes it alone.
        loss_fn: `loss_fn(module, batch)` returns one loss for each example.
        max_grad_norm, compression, microbatch: as for `Clipper`.
        epochs: the plan is this many times `len(data_loader)` steps, and a further one is refused.
        target_epsilon: what the whole plan may spend at `target_delta`. Give this or `noise_multiplier`.
    """
    if not isinstance(epochs, int) or epochs < 1:
        raise FedsketchError(f"epochs must be a whole number of at least 1, not {epochs}")
    return Private(
        module,
        optimizer,
        data_loader,
        Clipping(loss_fn, max_grad_norm, compression, microbatch),
        lambda rate, steps: Spending(rate, epochs * steps, target_delta, target_epsilon, noise_multiplier),
    )


class Clipping(NamedTuple):
    loss_fn: LossFn
    max_grad_norm: MaxNorm
    compression: float
    microbatch: int | None


def _without_frozen(limits: MaxNorm, module: nn.Module) -> MaxNorm:
    """A dict may have bounds for layers that are frozen at present. They add nothing to the noise."""
    if not isinstance(limits, Mapping):
        return limits
    trains: dict[str, bool] = {}
    for name, p in module.named_parameters():
        if keys := [key for key in limits if not key or f"{name}.".startswith(f"{key}.")]:
            key = max(keys, key=len)
            trains[key] = trains.get(key, False) or p.requires_grad
    return {key: limit for key, limit in limits.items() if trains.get(key, True)}


class _Trained:
    """The parameters that train at present, with their clipper and the bound on what it gives for an example."""

    def __init__(self, module: nn.Module, clipping: Clipping) -> None:
        loss_fn, limits, compression, microbatch = clipping
        limits = _without_frozen(limits, module)
        self.clipper = Clipper(module, loss_fn, limits, compression=compression, microbatch=microbatch)
        self.parameters = trainable(module)
        bounds = Bounds(limits, list(self.parameters))
        if math.inf in bounds.limits:
            raise FedsketchError("noise protects nothing without a finite max_grad_norm")
        self.bound, self.generators = math.hypot(*bounds.limits), own_generators(module)
        self.settings = {
            "the model": [(name, p.shape, p.dtype, p.requires_grad) for name, p in module.named_parameters()],
            "compression": float(compression),
            "max_grad_norm": (bounds.limits, bounds.layer_of),
        }

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def is_current(self, module: nn.Module) -> bool:
        return [id(p) for p in module.parameters() if p.requires_grad] == list(map(id, self.parameters.values()))


class Private:
    """What `make_private` returns. `plan` takes the sample rate and the steps of an epoch."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader,
        clipping: Clipping,
        plan: Callable[[float, int], Spending],
    ) -> None:
        module, optimizer = accelerated.plain_module(module), accelerated.plain_optimizer(optimizer)
        data_loader = accelerated.plain_loader(data_loader)
        if wrappers := _WRAPPERS & {kind.__name__ for part in module.modules() for kind in type(part).__mro__}:
            raise FedsketchError(f"make_private clips and sums for itself: pass the model without {min(wrappers)}")
        if optimizer in _PRIVATE or hasattr(optimizer, "original_optimizer"):
            raise FedsketchError("the optimizer is private already. Layers that are unfrozen later need no new call")
        self._module, self._clipping, self._trained = module, clipping, _Trained(module, clipping)
        self._ranks, self._scaling = Ranks(), Scaling(optimizer)
        self._refuse_strangers(optimizer)
        self._state = SteppedState(module, clipping.loss_fn)
        self._calls = itertools.count(1)  # unlike `steps`, it leaves out what a loaded model's state has had
        self._clipped: Clipped | None = None
        loader = PoissonLoader(
            data_loader, self._ranks, lambda: self._spending.steps_left(), lambda: self._trained.device
        )
        self._loader, self._spending = loader, plan(loader.rate, len(loader))
        settings = self._trained.settings | {
            "the data set or its order": (loader.examples, self._ranks.size > 1 and fingerprint(data_loader.dataset)),
            "the batch size": loader.batch_size,
            "the number of steps": self._spending.planned,
            "the noise": self._spending.multiplier,
        }
        self._spending.run = self._ranks.agree(settings, secrets.randbits(62), self._trained.device)
        self._spending.follow(optimizer)
        self._ranks.copy_from_first(itertools.chain(module.parameters(), module.buffers()))
        optimizer.register_step_pre_hook(self._release)
        _PRIVATE.add(optimizer)

    def _refuse_strangers(self, optimizer: Optimizer) -> None:
        """A parameter of the module that is unfrozen after `backward` has no gradient, and waits for the next."""
        trained, known = set(self._trained.parameters.values()), set(self._module.parameters())
        held = (p for group in optimizer.param_groups for p in group["params"])
        if any(p not in trained and (p.grad is not None or (p.requires_grad and p not in known)) for p in held):
            raise FedsketchError("the optimizer would update a parameter that is not among the module's trainable ones")

    def _follow_module(self) -> None:
        """For layers that were frozen or unfrozen. The noise follows the bound, so the accounting stays as it is."""
        if self._trained.is_current(self._module):
            return
        trained = _Trained(self._module, self._clipping)
        self._ranks.agree(trained.settings, 0, trained.device)
        self._ranks.copy_from_first(trained.parameters.values())
        for p in self._trained.parameters.values():
            p.grad = None
        self._trained = trained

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
        self._follow_module()
        trained = self._trained
        groups, seed = self._loader.groups(batch, trained.device), kernels.derive(self._spending.run, self.steps)
        with self._scaling.bypassed(trained.parameters.values()):
            with secret_draws(Source(), trained.device, trained.generators):
                clipped = clip_groups(lambda group: trained.clipper(group, seed), groups)
            self._state.step_to(next(self._calls), groups[0])
        self._clipped = clipped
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
        self._refuse_strangers(optimizer)
        self._scaling.before_step()
        clipped, self._clipped = self._clipped, None
        self._spending.charge(optimizer)
        deviation = self.noise_multiplier * self._trained.bound
        clipped.table = noisy_sum(self._ranks, clipped.table, lambda total: add_noise(total, deviation, Source()))
        clipped.table /= self._loader.batch_size
        for name, gradient in clipped.grads().items():
            set_grad(self._trained.parameters[name], gradient)
        return args, kwargs
