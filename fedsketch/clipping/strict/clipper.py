"""A clipper for weights that an adversary has chosen.

Weights that cancel magnify any rounding, so here an example's table is a function of that example, the model and its
own random draws, bit for bit:

- Every pass has one shape, which `vetting` chooses and checks on made-up examples. If it has any doubt, every example
  runs alone. No real example has a say in either.
- Norms, scales and the sum are float64, and come after all that can cancel (`exact`).
- An example on which the model fails adds zero, and nothing is raised.
- The same holds for a unit of several rows (`units`).

docs/privacy.md has the argument, and tests/privacy/test_hostile_server.py attacks it.
"""

import logging
import warnings
from collections.abc import Collection, Hashable, Iterable, Sequence

import torch
from torch import Tensor, nn

from fedsketch.clipping import modes
from fedsketch.clipping.batches import Batch, LossFn, form_of, gather, mapped, size_of
from fedsketch.clipping.bounds import Bounds
from fedsketch.clipping.clipper import Clipped
from fedsketch.clipping.eager import never_compiled
from fedsketch.clipping.isolation import restored
from fedsketch.clipping.model import layout_of
from fedsketch.clipping.padding import halving, in_full_groups
from fedsketch.clipping.parts import Unbatchable
from fedsketch.clipping.passes import Passes, recorded_pass
from fedsketch.clipping.ranges import range_checks
from fedsketch.clipping.strict.exact import in_float64
from fedsketch.clipping.strict.masks import without_reading_masks
from fedsketch.clipping.strict.units import ExactSum, add_units, packed
from fedsketch.clipping.strict.vetting import Shape, vet
from fedsketch.clipping.units import Gradients, UnitOrder
from fedsketch.errors import FedsketchError
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.sketch.layout import Layout

Outcome = tuple[Tensor, Tensor]  # the clipped sum of a group of examples or units, and their norms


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
        aimed: Layout | None = None,
    ) -> None:
        loss_fn = without_reading_masks(loss_fn)

        def guarded_loss(model: nn.Module, batch: Batch) -> Tensor:
            with range_checks(self._passes.device):
                return loss_fn(model, batch)

        self._passes: Passes = Passes(model, guarded_loss)
        self._trial, self._width = Passes(model, loss_fn), width
        self._bounds = Bounds(max_norm, list(self._passes.parameters))
        self._seed, self._sketch = 0, FactoredSketch(layout_of(model, compression, rows, whole, aimed), 0)
        self._shapes: dict[Hashable, Shape] = {}
        self._has_failed = False

    @never_compiled
    @torch.enable_grad()
    def shape_for(self, like: Batch, may_refuse: bool = False) -> Shape:
        """Reads only the form of `like`. A model that plainly mixes examples is refused, or else runs them alone."""
        key = form_of(like), self._trial.model.training, torch.is_autocast_enabled(self._trial.device.type)
        if key not in self._shapes:
            try:
                sketch = FactoredSketch(self._sketch.layout.made_up(), 0)
                self._shapes[key] = vet(self._trial, like, sketch, self._width)
            except Exception as error:
                if may_refuse and isinstance(error, FedsketchError):
                    raise
                known = isinstance(error, Unbatchable | FedsketchError)
                reason = error if known else f"the model fails on made-up examples with values from 0 to 1 ({error!r})"
                self._shapes[key] = Shape.alone()
                warnings.warn(f"{reason}, so each example gets a pass of its own: correct, but slow", stacklevel=1)
        return self._shapes[key]

    @never_compiled
    @torch.enable_grad()
    def __call__(self, batch: Batch, seed: int = 0) -> Clipped:
        """An example that fails has the norm NaN."""
        self._use_hash(seed)
        size = size_of(batch)
        if not size:
            return self._summed([], 0)
        shape = self.shape_for(batch)

        def attempt(group: list[int], count: int) -> Outcome:
            examples, table = self._gradients(batch, torch.tensor(group), slice(count), shape), self._zeros()
            return table, modes.add_clipped(examples.as_pass(), table, self._bounds, "fused")

        # In a random order, one more example moves at most one other: a second guard, should a place ever matter.
        order = torch.randperm(size, device="cpu").tolist()
        with shape.kernels.in_use():
            return self._summed(in_full_groups(order, shape.width, attempt), size)

    @never_compiled
    @torch.enable_grad()
    def by_unit(self, batch: Batch, units: Tensor, seed: int = 0) -> Clipped:
        """As `Clipper.by_unit`. A unit with a row that fails adds zero, and has the norm NaN."""
        self._use_hash(seed)
        order = UnitOrder(units, size_of(batch), shuffle=True)
        if not order.count:
            return self._summed([], 0)
        shape = self.shape_for(batch)

        def gradients(rows: Tensor) -> Gradients:
            places = torch.randperm(shape.width, device="cpu")  # so that no row's place can be foreseen
            full = rows[:1].repeat(shape.width).index_copy_(0, places[: len(rows)], rows)
            return self._gradients(batch, full, places[: len(rows)].to(self._passes.device), shape)

        def attempt(ranks: range) -> Outcome:
            rows, table = order.rows[order.starts[ranks.start] : order.starts[ranks.stop]], self._zeros()
            if len(rows) > shape.width:
                large = ExactSum(table)
                for piece in rows.split(shape.width):
                    large.add(gradients(piece))
                return table, large.add_clipped(self._bounds)
            found = gradients(rows)
            return table, torch.cat([add_units(found[run], n, table, self._bounds) for run, n in order.runs(ranks)])

        with shape.kernels.in_use():
            by_rank = self._summed(halving(packed(order, shape.width), attempt), order.count)
        return Clipped(by_rank.norms[order.ranks], by_rank.table, self._sketch)

    def _use_hash(self, seed: int) -> None:
        if seed != self._seed:
            self._seed, self._sketch = seed, FactoredSketch(self._sketch.layout, int(seed))

    def _zeros(self) -> Tensor:
        return torch.zeros(self._sketch.layout.cells, dtype=torch.float64, device=self._passes.device)

    def _gradients(self, batch: Batch, rows: Tensor, real: slice | Tensor, shape: Shape) -> Gradients:
        """One pass over `rows` of the batch. Those at the places `real` are returned, and the others only fill it."""
        passes, batch = self._passes, mapped(gather(batch, rows), Tensor.contiguous)
        passes.axes = shape.axes
        with restored(passes.model) if shape.width == 1 else shape.kernels.products():
            if shape.width == 1:
                examples = passes.alone(batch, self._sketch)
            else:
                examples = recorded_pass(*passes.record(batch, self._sketch))
            return Gradients(examples.losses[real], in_float64(examples, real))

    def _summed(self, outcomes: Iterable[tuple[Sequence[int], Outcome | Exception]], count: int) -> Clipped:
        """Adds up the groups' tables. The norm of any of the `count` members that failed stays NaN."""
        table = self._zeros()
        norms = table.new_full((count,), torch.nan)
        for group, outcome in outcomes:
            if isinstance(outcome, Exception):
                self._log_failure(outcome)
            else:
                table += outcome[0]
                norms[torch.tensor(group, device=table.device)] = outcome[1]
        return Clipped(norms, table, self._sketch)

    def _log_failure(self, error: Exception) -> None:
        """Once, and in this process's log alone."""
        if not self._has_failed:
            self._has_failed = True
            logging.getLogger(__name__).error("examples add nothing, as the model fails on them", exc_info=error)
