"""Opacus's distributed optimizer, with a sketch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from opacus.optimizers import DPOptimizer
from torch import Tensor
from torch.optim import Optimizer

from fedsketch import kernels
from fedsketch.distributed.ranks import Ranks, digest, noisy_sum, set_grad
from fedsketch.distributed.samples import add_clipped
from fedsketch.errors import FedsketchError
from fedsketch.privacy import randomness
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.sketch.layout import plan_layout


class SketchedDPOptimizer(DPOptimizer):
    """Stands in for Opacus's DistributedDPOptimizer, and sums one table in place of every gradient.

    Each example's `grad_sample` is sketched, and that table is clipped by its exact norm. Rank 0 adds the noise
    to the sum of the tables, so the ranks must trust each other. With no process group it is a single rank.

    Args:
        optimizer, noise_multiplier, loss_reduction, generator: as in Opacus.
        max_grad_norm: the bound, or for per-layer clipping a list with one for each trainable parameter.
        expected_batch_size: on one rank, as in Opacus.
        secure_mode: noise from ChaCha20, keyed by the operating system. It takes no `generator`.
        compression: the table has at least this many times fewer values than the trainable parameters.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        expected_batch_size: float | None,
        loss_reduction: str = "mean",
        generator: torch.Generator | None = None,
        secure_mode: bool = False,
        compression: float = 1,
    ) -> None:
        if isinstance(optimizer, DPOptimizer):
            raise FedsketchError("the optimizer is private already: pass its original_optimizer")
        if secure_mode and generator is not None:
            raise FedsketchError("secure_mode takes its key from the operating system: pass no generator")
        self._per_layer = isinstance(max_grad_norm, Sequence)
        limits = [float(x) for x in (max_grad_norm if isinstance(max_grad_norm, Sequence) else [max_grad_norm])]
        if not limits or not all(0 < limit < math.inf for limit in limits):
            raise FedsketchError(f"max_grad_norm must be positive and finite, not {max_grad_norm}")
        if not 0 <= noise_multiplier < math.inf:
            raise FedsketchError(f"noise_multiplier must be finite and at least 0, not {noise_multiplier}")
        if loss_reduction == "mean" and not (expected_batch_size or 0) > 0:
            raise FedsketchError(f"a mean needs a positive expected_batch_size, not {expected_batch_size}")
        super().__init__(
            optimizer,
            noise_multiplier=noise_multiplier,
            max_grad_norm=math.hypot(*limits),
            expected_batch_size=expected_batch_size,
            loss_reduction=loss_reduction,
            generator=generator,
            secure_mode=secure_mode,
        )
        # Opacus's schedulers set max_grad_norm alone, so the layers' bounds are kept as shares of it.
        self._shares = [limit / self.max_grad_norm for limit in limits]
        self._compression, self._ranks = compression, Ranks()
        self.rank, self.world_size = self._ranks.rank, self._ranks.size
        self._table: Tensor | None = None  # this rank's clipped sum, from the first pass of a step to its end
        self._bound, self._steps = 0.0, 0
        self._plan()

    def _plan(self) -> None:
        """Lays out the table for the parameters that are trainable now."""
        params = self.params
        if self._table is not None:
            raise FedsketchError("parameters were frozen or thawed between the passes of one step")
        if self._per_layer and len(self._shares) != len(params):
            raise FedsketchError(
                f"max_grad_norm lists {len(self._shares)} bounds for {len(params)} trainable parameters"
            )
        if any(p.is_complex() for p in params):
            raise FedsketchError("only real parameters can be sketched")
        shapes = {str(number): p.shape for number, p in enumerate(params)}
        self._layout = plan_layout(shapes, {}, self._compression, 1)
        if params:
            settings = {
                "the trainable parameters": [(p.shape, p.dtype) for p in params],
                "compression": self._layout,
                "max_grad_norm": (self.max_grad_norm, self._shares),
                "noise_multiplier": float(self.noise_multiplier),
                "expected_batch_size": self.loss_reduction == "mean" and float(self.expected_batch_size),
            }
            # The hashes follow torch.manual_seed, and take no draw from the generator that may make the noise.
            self._seed = self._ranks.agree(settings, digest(torch.get_rng_state().numpy().tobytes()), params[0].device)
        self._planned = params

    def clip_and_accumulate(self) -> None:
        params, samples = self.params, self.grad_samples
        if list(map(id, params)) != list(map(id, self._planned)):
            self._plan()
        passes = [x for p in params for x in (p.grad_sample if isinstance(p.grad_sample, list) else [p.grad_sample])]
        if any(hasattr(x, "_processed") for x in passes):  # Opacus's own mark
            raise FedsketchError("these gradients were used in an earlier step: call optimizer.zero_grad() after each")
        if len({len(sample) for sample in samples}) > 1:
            raise FedsketchError("the layers saw different numbers of examples: is the batch their first axis?")
        for x in passes:
            x._processed = True
        if self._table is None:
            dtype = torch.float64 if any(p.dtype == torch.float64 for p in params) else torch.float32
            self._table, self._bound = kernels.zeros((self._layout.cells,), dtype, params[0].device), 0.0
            self._sketch = FactoredSketch(self._layout, kernels.derive(self._seed, self._steps))
        self._bound = max(self._bound, self.max_grad_norm)  # a scheduler may lower it between two passes
        with torch.no_grad(), torch.autocast(self._table.device.type, enabled=False):
            add_clipped(self._table, self._sketch, samples, [share * self.max_grad_norm for share in self._shares])

    def add_noise(self) -> None:
        """Does nothing. Opacus calls it before `reduce_gradients`, which adds the noise after the ranks' sum."""

    def _noised(self, total: Tensor) -> Tensor:
        """In either mode the noise is made and added in float64, and the result is rounded once."""
        deviation = self.noise_multiplier * self._bound
        if deviation == 0:
            return total
        if self.secure_mode:
            return randomness.add_noise(total, deviation, randomness.Source())
        noise = torch.empty_like(total, dtype=torch.float64).normal_(0, deviation, generator=self.generator)
        return total.copy_(noise.add_(total))

    def reduce_gradients(self) -> None:
        """Sums the ranks' tables, adds the noise and unsketches into each `grad`. It does nothing the second time."""
        if self._table is None or self._is_last_step_skipped:
            return
        table, self._table = self._table, None
        self._steps += 1
        table = noisy_sum(self._ranks, table, self._noised)
        if self.loss_reduction == "mean":
            table /= self.expected_batch_size * self.accumulated_iterations * self.world_size
        for p, gradient in zip(self._planned, self._sketch.unsketch(table).values(), strict=True):
            set_grad(p, gradient)

    def pre_step(self, closure: Callable[[], Any] | None = None) -> bool:
        """Whether the wrapped optimizer should step. If so, the hook has seen the gradients of all ranks."""
        if not self.params:
            return True
        self.clip_and_accumulate()
        self._is_last_step_skipped = self._check_skip_next_step()
        if self._is_last_step_skipped:
            return False
        self.add_noise()
        self.reduce_gradients()
        if self.step_hook:
            self.step_hook(self)
        return True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Returns the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self.pre_step():
            self.original_optimizer.step()
        return loss
