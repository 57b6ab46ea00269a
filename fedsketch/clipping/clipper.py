"""The public clipper: microbatches, the choice of path, and the result."""

import math
import warnings
from collections import Counter

import torch
from torch import Tensor, nn

import fedsketch.clipping.layers  # noqa: F401 (registers the rules)
from fedsketch.clipping import checks
from fedsketch.clipping.batches import Batch, LossFn, losses_of, mapped, size_of, take
from fedsketch.clipping.collector import Collector
from fedsketch.clipping.model import layout_of, refuse_mixing_modules, trainable
from fedsketch.clipping.recorder import Recorder, Unbatchable, formed_terms
from fedsketch.errors import FedsketchError
from fedsketch.sketch.factored import FactoredSketch

_MODES = ("auto", "naive")
_TRIAL = 3  # examples in the trial that checks a model and measures its memory
_CPU_BUDGET = 1 << 28  # bytes for a microbatch


class Clipped:
    """One batch, clipped.

    `table` is the flat sum of the clipped examples, as it would be sent. `norms` holds the norm of each
    example's own table before clipping; they are private data that no noise covers.
    """

    def __init__(self, norms: Tensor, table: Tensor, sketch: FactoredSketch) -> None:
        self.norms = norms
        self.table = table
        self._sketch = sketch

    def grads(self) -> dict[str, Tensor]:
        """`table` unsketched, by parameter name. At compression 1 this is the clipped sum itself."""
        return self._sketch.unsketch(self.table)


class Clipper:
    """Sums a batch's per-example gradients, each sketched and then clipped to `max_norm`.

    Adding or removing an example moves `table` by at most `max_norm`, whatever the hash, because what is
    clipped is the example's own table. An example whose loss or norm is not finite adds zero. The model,
    its `.grad` fields and its hooks are left as they were found.

    Args:
        model: its trainable parameters are fixed here.
        loss_fn: `loss_fn(model, batch)` returns one loss for each example.
        max_norm: the bound; `math.inf` clips nothing.
        mode: `naive` forms every example's table; `auto` avoids that where it is cheaper to.
        compression: `table` has at least this many times fewer values than the trainable parameters.
        rows: independent hashes that share the table.
        microbatch: the most examples in one pass. By default it is chosen to bound the memory.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        max_norm: float,
        mode: str = "auto",
        compression: float = 1,
        *,
        rows: int = 1,
        microbatch: int | None = None,
    ) -> None:
        if not max_norm > 0:
            raise FedsketchError(f"max_norm must be positive, not {max_norm}")
        if mode not in _MODES:
            raise FedsketchError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
        if microbatch is not None and microbatch < 1:
            raise FedsketchError(f"microbatch must be at least 1, not {microbatch}")
        refuse_mixing_modules(model)
        self._model, self._loss_fn, self._max_norm, self._mode = model, loss_fn, max_norm, mode
        self._microbatch = microbatch
        self._parameters = trainable(model)
        self._layout = layout_of(model, compression, rows)
        self._seed, self._sketch = 0, FactoredSketch(self._layout, 0)
        self._batchable = True
        self._checked: set[tuple] = set()
        self._fitting: dict[int, int] = {}
        self._calls = 0

    def __call__(self, batch: Batch, seed: int = 0) -> Clipped:
        """`batch` is a tuple or dict of tensors, and `seed` picks the hash."""
        size = size_of(batch)
        if seed != self._seed:
            self._seed, self._sketch = seed, FactoredSketch(self._layout, int(seed))
        first = next(iter(self._parameters.values()))
        table = first.new_zeros(self._layout.cells, dtype=torch.promote_types(first.dtype, torch.float32))
        norms = [table.new_zeros(0)]
        if size:
            with torch.enable_grad():
                passes = math.ceil(size / self._plan(batch, table))
                for i in range(passes):
                    examples = take(batch, slice(i * size // passes, (i + 1) * size // passes))
                    norms.append(self._add(examples, table))
        return Clipped(torch.cat(norms), table, self._sketch)

    def _record(self, batch: Batch, keep_inputs: bool = False) -> tuple[Recorder, Tensor]:
        recorder = Recorder(self._parameters, self._sketch, size_of(batch))
        recorder.inputs = [] if keep_inputs else None
        with recorder:
            return recorder, losses_of(self._model, self._loss_fn, batch)

    def _collect(self, recorder: Recorder, losses: Tensor) -> Collector:
        collector = Collector(recorder.uses, form_all=self._mode == "naive")
        with torch.autocast(losses.device.type, enabled=False):
            recorder.backward(losses, torch.ones_like(losses), collector.receive, again=False)
        return collector

    def _finish(self, collector: Collector, table: Tensor, losses: Tensor) -> Tensor:
        with torch.autocast(table.device.type, enabled=False):
            return collector.finish(table, losses.detach(), self._max_norm, self._sketch.row_scale)

    def _give_up(self, reason: Unbatchable) -> None:
        self._batchable = False
        warnings.warn(f"{reason}, so each example gets a pass of its own: correct, but slow", stacklevel=4)

    def _plan(self, batch: Batch, table: Tensor) -> int:
        """The microbatch size. A trial finds it, and is repeated ever more rarely as the weights change."""
        size, shape = size_of(batch), checks.values_per_example(batch).bit_length()
        if size == 1:
            return 1
        self._calls += 1
        if self._batchable and (shape not in self._fitting or self._calls in (16, 256, 4096, 65536)):
            trial = take(batch, slice(_TRIAL))
            checks.refuse_mixed_losses(self._model, self._loss_fn, trial, table.device)
            try:
                self._checked.add(tuple(checks.require_separate_examples(self._record, trial, table.device).trace))
                self._fitting[shape] = self._examples_that_fit(trial, table)
            except Unbatchable as reason:
                self._give_up(reason)
        return self._microbatch or self._fitting.get(shape, size)

    def _examples_that_fit(self, trial: Batch, table: Tensor) -> int:
        weights = {p.untyped_storage().data_ptr() for p in self._model.parameters()}
        saved: dict[int, int] = {}

        def count(x: Tensor) -> Tensor:
            if not x.is_sparse and x.untyped_storage().data_ptr() not in weights:
                saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x.detach()

        with checks.same_draws(table.device):
            with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
                recorder, losses = self._record(mapped(trial, torch.clone))
            held = self._collect(recorder, losses).held() * table.element_size()
        budget = torch.cuda.mem_get_info(table.device)[0] // 2 if table.is_cuda else _CPU_BUDGET
        return max(1, budget // (sum(saved.values()) // size_of(trial) + held + 1))

    def _add(self, batch: Batch, table: Tensor) -> Tensor:
        """Adds one microbatch to the table, and returns its norms."""
        if self._batchable:
            try:
                recorder, losses = self._record(batch)
                if recorder.size > 1 and tuple(recorder.trace) not in self._checked:
                    checks.require_separate_examples(self._record, batch, table.device)
                    self._checked.add(tuple(recorder.trace))
                collector = self._collect(recorder, losses)
            except Unbatchable as reason:
                self._give_up(reason)
            else:
                return self._finish(collector, table, losses)
        return torch.cat([self._add_alone(take(batch, slice(i, i + 1)), table) for i in range(size_of(batch))])

    def _add_alone(self, example: Batch, table: Tensor) -> Tensor:
        """The general path: ordinary autograd on one example."""
        loss = losses_of(self._model, self._loss_fn, example)
        collector = Collector(Counter(), form_all=True)
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss.sum(), list(self._parameters.values()), allow_unused=True)
            for name, gradient in zip(self._parameters, gradients, strict=True):
                if gradient is not None:
                    for part, term in formed_terms(self._sketch.parts[name], gradient.to_dense()[None]):
                        collector.add(part, term)
        return self._finish(collector, table, loss)
