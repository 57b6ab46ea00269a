"""A clipper for weights that an adversary has chosen.

Weights that cancel magnify any rounding, so here an example's table is a function of that example, the model and its
own random draws, bit for bit:

- Every pass has one shape, which `vetting` chooses and checks on made-up examples. If it has any doubt, every example
  runs alone. No real example has a say in either.
- Norms, scales and the sum are float64, and come after all that can cancel (`exact`).
- An example on which the model fails adds zero, and nothing is raised.

docs/privacy.md has the argument, and tests/privacy/test_hostile_server.py attacks it.
"""

import logging
import warnings
from collections.abc import Collection, Hashable

import torch
from torch import Tensor, nn

from fedsketch.clipping import modes
from fedsketch.clipping.batches import Batch, LossFn, form_of, mapped, size_of
from fedsketch.clipping.bounds import Bounds
from fedsketch.clipping.clipper import Clipped
from fedsketch.clipping.isolation import restored
from fedsketch.clipping.model import layout_of
from fedsketch.clipping.padding import in_full_groups
from fedsketch.clipping.parts import Unbatchable
from fedsketch.clipping.passes import Pass, Passes, recorded_pass
from fedsketch.clipping.ranges import range_checks
from fedsketch.clipping.strict.exact import in_float64
from fedsketch.clipping.strict.vetting import Shape, vet
from fedsketch.errors import FedsketchError
from fedsketch.sketch.factored import FactoredSketch


class StrictClipper:
    """As `Clipper`, with one bound and a float64 table. `width` is the most examples in a pass."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        max_norm: float,
        width: int,
        compression: float = 1,
        rows: int = 1,
        whole: Collection[str] = (),
    ) -> None:
        def guarded_loss(model: nn.Module, batch: Batch) -> Tensor:
            with range_checks(self._passes.device):
                return loss_fn(model, batch)

        self._passes: Passes = Passes(model, guarded_loss)
        self._trial, self._width = Passes(model, loss_fn), width
        self._bounds = Bounds(max_norm, list(self._passes.parameters))
        self._seed, self._sketch = 0, FactoredSketch(layout_of(model, compression, rows, whole), 0)
        self._shapes: dict[Hashable, Shape] = {}
        self._has_failed = False

    @torch.enable_grad()
    def shape_for(self, like: Batch, may_refuse: bool = False) -> Shape:
        """Reads only the form of `like`. A model that plainly mixes examples is refused, or else runs them alone."""
        key = form_of(like), self._trial.model.training, torch.is_autocast_enabled(self._trial.device.type)
        if key not in self._shapes:
            try:
                self._shapes[key] = vet(self._trial, like, FactoredSketch(self._sketch.layout, 0), self._width)
            except Exception as error:
                if may_refuse and isinstance(error, FedsketchError):
                    raise
                known = isinstance(error, Unbatchable | FedsketchError)
                reason = error if known else f"the model fails on made-up examples with values from 0 to 1 ({error!r})"
                self._shapes[key] = Shape.alone()
                warnings.warn(f"{reason}, so each example gets a pass of its own: correct, but slow", stacklevel=1)
        return self._shapes[key]

    @torch.enable_grad()
    def __call__(self, batch: Batch, seed: int = 0) -> Clipped:
        """An example that fails has the norm NaN."""
        if seed != self._seed:
            self._seed, self._sketch = seed, FactoredSketch(self._sketch.layout, int(seed))
        size, device = size_of(batch), self._passes.device
        table = torch.zeros(self._sketch.layout.cells, dtype=torch.float64, device=device)
        norms = table.new_full((size,), torch.nan)
        if size:
            shape = self.shape_for(batch)
            self._passes.axes = shape.axes

            def attempt(group: list[int], count: int) -> tuple[Tensor, Tensor]:
                index = torch.tensor(group, device=device)
                return self._clipped(mapped(batch, lambda x: x.index_select(0, index).contiguous()), count, shape)

            # In a random order, one more example moves at most one other: a second guard, should a place ever matter.
            order = torch.randperm(size, device="cpu").tolist()
            with shape.kernels.in_use():
                for group, result in in_full_groups(order, shape.width, attempt):
                    if isinstance(result, Exception):
                        self._log_failure(result)
                    else:
                        table += result[0]
                        norms[torch.tensor(group, device=device)] = result[1]
        return Clipped(norms, table, self._sketch)

    def _clipped(self, batch: Batch, count: int, shape: Shape) -> tuple[Tensor, Tensor]:
        """The clipped sum of the first `count` examples of one pass, and their norms."""
        passes = self._passes
        with restored(passes.model) if shape.width == 1 else shape.kernels.products():
            if shape.width == 1:
                examples = passes.alone(batch, self._sketch)
            else:
                examples = recorded_pass(*passes.record(batch, self._sketch))
            exact = Pass.of(examples.losses[:count], in_float64(examples, count).items())
        table = torch.zeros(self._sketch.layout.cells, dtype=torch.float64, device=passes.device)
        return table, modes.add_clipped(exact, table, self._bounds, "fused")

    def _log_failure(self, error: Exception) -> None:
        """Once, and in this process's log alone."""
        if not self._has_failed:
            self._has_failed = True
            logging.getLogger(__name__).error("examples add nothing, as the model fails on them", exc_info=error)
