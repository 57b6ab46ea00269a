"""Runs a batch as microbatches, by the rules where the checks allow it and one example at a time where not."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from fractions import Fraction
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from fedsketch.clipping import checks, quicker, routing
from fedsketch.clipping.batches import (
    Batch,
    LossFn,
    form_of,
    gather,
    losses_of,
    mapped,
    size_of,
    take,
    telling_size,
    tensors_of,
)
from fedsketch.clipping.dispatch import WithoutChance
from fedsketch.clipping.memory import SavedBytes
from fedsketch.clipping.microbatches import Microbatches
from fedsketch.clipping.parts import Unbatchable
from fedsketch.clipping.passes import Pass, Passes, recorded_pass
from fedsketch.clipping.recorder import Recorder, Site
from fedsketch.clipping.shared_draws import require_own_draws
from fedsketch.clipping.state import HeldState
from fedsketch.errors import FedsketchError
from fedsketch.sketch.factored import FactoredSketch

Result = TypeVar("Result")
_CHECKED_CALLS = (1, 16, 256, 4096, 65536)  # what a model does may change as it trains
_MOST_LAYOUTS = 1024  # where the data decide them, every batch has a new one


class Runner(Passes):
    functional = quicker

    def __init__(self, model: nn.Module, loss_fn: LossFn, microbatch: int | None) -> None:
        self._state = HeldState(model, loss_fn)
        super().__init__(model, self._state.loss)
        self._microbatch, self._microbatches = microbatch, Microbatches()
        self._batchable = True
        self._warned = self._changes_batch = False
        self._unproven: dict[tuple, set[int]] = {}  # for each checked trace, the sites that had no gradient
        self._row_counts: dict[Hashable, list[Fraction]] = {}  # of an example, by its form and the trace
        self._layouts: set[Hashable] = set()  # of the rows, in the passes that have been checked
        self._proven: set[Hashable] = set()  # where rows are followed, the sites that have been checked
        self._fitting: dict[tuple, int] = {}  # examples in a pass, for each kind of batch that passed its last trial
        self._calls: Counter[bool] = Counter()

    @torch.enable_grad()
    def run(
        self,
        batch: Batch,
        sketch: FactoredSketch,
        use: Callable[[Pass], None],
        held: Callable[[Pass], int],
        order: Tensor | None = None,
    ) -> None:
        """Calls `use` for each microbatch, in order. It must change nothing until its first backward pass is over.

        `held` tells how many values `use` would keep for each example. `order` lists all the rows, if they should
        not run as they stand.
        """
        size = size_of(batch)
        if torch.is_inference_mode_enabled():
            raise FedsketchError("gradients cannot be clipped under torch.inference_mode(); torch.no_grad() is fine")
        if [id(p) for p in self.model.parameters() if p.requires_grad] != list(map(id, self.parameters.values())):
            raise FedsketchError("the model's trainable parameters were replaced or frozen: make a new Clipper")
        if size > 0:
            with self._state.holding(batch):
                self._run_in_passes(batch, sketch, use, held, order)

    def _run_in_passes(
        self,
        batch: Batch,
        sketch: FactoredSketch,
        use: Callable[[Pass], None],
        held: Callable[[Pass], int],
        order: Tensor | None,
    ) -> None:
        size = size_of(batch)
        call = self._calls[size > 1] + 1
        modes = tuple(module.training for module in self.model.modules())  # some layers mix only in training mode
        kind = (sum(x[0].numel() for x in tensors_of(batch)).bit_length(), sketch.layout.cells, order is None, modes)
        if call in _CHECKED_CALLS or (self._batchable and size > 1 and kind not in self._fitting):
            with checks.same_draws(self.device):
                self._try_out(batch, sketch, kind, held)
        self._calls[size > 1] = call  # one that is refused does not count, so the next is checked too

        def attempt(rows: slice, use: Callable[[Pass], None]) -> None:
            self._run_microbatch(take(batch, rows) if order is None else gather(batch, order[rows]), sketch, use)

        self._microbatches.run(size, self._microbatch or self._fitting.get(kind, size), attempt, use)

    def _try_out(self, batch: Batch, sketch: FactoredSketch, kind: tuple, held: Callable[[Pass], int]) -> None:
        """Checks the model on a few examples and measures them; the next real microbatch is then checked too."""
        size, one = size_of(batch), take(batch, [0])
        versions = [x._version for x in tensors_of(one)]
        before = checks.generator_states(self.device)
        checks.refuse_hidden_graphs(losses_of(self.model, self.loss_fn, one))
        draws = checks.generator_states(self.device) != before
        self._changes_batch |= versions != [x._version for x in tensors_of(one)]
        if size == 1 or self._microbatch == 1:
            return
        count = min(telling_size(batch), self._microbatch or size, size)
        self._batchable, doubts, fitting = True, [], 1
        self._fitting.pop(kind, None)
        self._unproven.clear()
        self._proven.clear()
        self._row_counts.clear()
        self._layouts.clear()
        few = take(batch, list(range(count)))
        try:
            measure = partial(self._examples_that_fit, few, sketch, held)
            fitting = self._following_if_needed(measure, measure)
            count = max(count, self._microbatch or fitting)
        except Unbatchable as reason:
            doubts.append(str(reason))
        try:
            checks.refuse_mixed_losses(self.model, self.loss_fn, take(batch, slice(count)), self.device)
            if draws:
                # Where a router drops rows, its own draws would otherwise decide how many the experts make.
                with WithoutChance() if self.follows_rows else contextlib.nullcontext():
                    require_own_draws(partial(losses_of, self.model, self.loss_fn), batch)
        except Unbatchable as reason:
            doubts.append(str(reason))
        if doubts:
            self._give_up(doubts[0])
        else:
            self._fitting[kind] = fitting

    def _examples_that_fit(self, few: Batch, sketch: FactoredSketch, held: Callable[[Pass], int]) -> int:
        self.learn_axes(few, sketch)
        saved = SavedBytes(self.model)
        recorder, losses = self.record(mapped(few, torch.clone), sketch, counting=saved)
        with torch.autocast(self.device.type, enabled=False):
            values = held(recorded_pass(recorder, losses))
        return saved.examples_that_fit(size_of(few), values + recorder.most_recomputed(), self.device)

    def _following_if_needed(self, attempt: Callable[[], Result], second: Callable[[], Result]) -> Result:
        """If a row's place does not tell its example, the `second` attempt follows the rows, as all later passes do."""
        try:
            return attempt()
        except Unbatchable:
            if self.follows_rows:
                raise
        self.follows_rows = True
        try:
            return second()
        except Unbatchable:
            self.follows_rows = False
            raise

    def _give_up(self, reason: str) -> None:
        """Until the next trial, which then speaks only for its own kind of batch."""
        self._batchable = False
        self._fitting.clear()
        if not self._warned:
            self._warned = True
            warnings.warn(f"{reason}, so each example gets a pass of its own: correct, but slow", stacklevel=2)

    def _checked_pass(self, batch: Batch, sketch: FactoredSketch) -> Pass:
        """A new trace is checked, and again when a site that had no gradient, as under a zero layer, gets one."""
        # The batch may have to run again, so a model that writes to it gets a copy.
        recorder, losses = self.record(mapped(batch, torch.clone) if self._changes_batch else batch, sketch)
        trace, awake = tuple(recorder.trace), set()
        autocast = torch.autocast(
            self.device.type, torch.get_autocast_dtype(self.device.type), torch.is_autocast_enabled(self.device.type)
        )
        if recorder.size == 1:
            return recorded_pass(recorder, losses)
        if recorder.owners:
            return self._followed_pass(batch, sketch, recorder, losses, autocast)
        order = recorder.order_taken()
        layout = self._rows_in_proportion(batch, recorder), order

        def watch(site: Site, gradient: Tensor) -> None:
            if site.number in self._unproven.get(trace, ()) and gradient.any():
                awake.add(site.number)

        def check() -> None:
            if awake or trace not in self._unproven or layout not in self._layouts:
                with autocast:
                    checked, unproven = checks.require_separate_examples(
                        lambda b, keep: self.record(b, sketch, keep),
                        batch,
                        self.device,
                        every_pair=isinstance(order, tuple),
                    )
                self._unproven[checked] = unproven & self._unproven.get(checked, unproven)
                if len(self._layouts) >= _MOST_LAYOUTS:
                    self._layouts.clear()
                self._layouts.add(layout)
                awake.clear()

        return recorded_pass(recorder, losses, watch, check)

    def _rows_in_proportion(self, batch: Batch, recorder: Recorder) -> Hashable:
        """A check on examples with equally many rows, as with no padding, says nothing of a batch with other counts."""
        trace, counts = tuple(recorder.trace), [Fraction(count, recorder.size) for count in recorder.row_counts]
        if counts and self._row_counts.setdefault((form_of(batch), trace), counts) != counts:
            raise Unbatchable("the data decide how many rows an example has")
        length = max(1, tensors_of(batch)[0][0].numel())
        return trace, *(count / length for count in counts)

    def _followed_pass(
        self, batch: Batch, sketch: FactoredSketch, recorder: Recorder, losses: Tensor, autocast: torch.autocast
    ) -> Pass:
        """A site is checked when it first gets a gradient, and the routing then and whenever it is in doubt."""
        assert recorder.owners
        keys, record = routing.site_keys(recorder), partial(self.record, sketch=sketch)
        coarse = torch.is_autocast_enabled(self.device.type) or any(p.itemsize < 4 for p in self.model.parameters())
        is_new, is_doubtful = False, recorder.owners.places.may_matter or not recorder.owners.written_evenly()

        def watch(site: Site, gradient: Tensor) -> None:
            nonlocal is_new
            is_new = is_new or (keys[site.number] not in self._proven and bool(gradient.any()))

        def check() -> None:
            nonlocal is_new, is_doubtful
            if is_new or is_doubtful:
                with autocast, checks.same_draws(self.device):
                    routing.require_same_in_halves(record, batch, coarse)
                    self._proven |= routing.proven_sites(record, batch) if is_new else set()
                is_new = is_doubtful = False

        return recorded_pass(recorder, losses, watch, check)

    def _run_microbatch(self, batch: Batch, sketch: FactoredSketch, use: Callable[[Pass], None]) -> None:
        def without_autocast(examples: Pass) -> None:
            with torch.autocast(self.device.type, enabled=False):
                use(examples)

        def attempt() -> None:
            without_autocast(self._checked_pass(batch, sketch))

        def relearn_and_attempt() -> None:
            with checks.same_draws(self.device):
                self.learn_axes(take(batch, slice(telling_size(batch))), sketch)
            attempt()

        if self._batchable:
            try:
                return self._following_if_needed(attempt, relearn_and_attempt)
            except Unbatchable as reason:
                self._give_up(str(reason))
        for i in range(size_of(batch)):
            without_autocast(self.alone(take(batch, [i]), sketch))
