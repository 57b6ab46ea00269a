"""Runs a batch as microbatches, by the rules where the checks allow it and one example at a time where not."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsketch.clipping import checks
from fedsketch.clipping.batches import Batch, LossFn, losses_of, mapped, size_of, take, tensors_of
from fedsketch.clipping.layers.custom import hooks, watched_modules
from fedsketch.clipping.memory import SavedBytes
from fedsketch.clipping.model import refuse_mixing_modules, trainable
from fedsketch.clipping.parts import Unbatchable, formed_terms, real_terms
from fedsketch.clipping.recorder import Axes, Recorder, Site
from fedsketch.clipping.terms import Term
from fedsketch.errors import FedsketchError
from fedsketch.sketch.factored import FactoredSketch, Part

Receive = Callable[[Part, Term], None]
_CHECKED_CALLS = (1, 16, 256, 4096, 65536)  # what a model does may change as it trains


@dataclass(frozen=True)
class Pass:
    """A forward pass. `backward(receive, again)` hands out its terms, `uses[part]` of them at most for a part."""

    losses: Tensor
    uses: Counter[Part]
    backward: Callable[[Receive, bool], None]


class Runner:
    def __init__(self, model: nn.Module, loss_fn: LossFn, microbatch: int | None) -> None:
        refuse_mixing_modules(model)
        self.parameters = trainable(model)
        self._model, self._loss_fn, self._microbatch = model, loss_fn, microbatch
        self._watched = watched_modules(model)
        self._batchable = True
        self._warned = self._changes_batch = False
        self._axes: Axes = {}
        self._unproven: dict[tuple, set[int]] = {}  # for each checked trace, the sites that had no gradient
        self._fitting: dict[tuple, int] = {}
        self._calls: Counter[bool] = Counter()

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    @torch.enable_grad()
    def run(
        self, batch: Batch, sketch: FactoredSketch, use: Callable[[Pass], None], held: Callable[[Pass], int]
    ) -> None:
        """Calls `use` for each microbatch, in order. It must change nothing until its first backward pass is over.

        `held` tells how many values `use` would keep for each example.
        """
        size = size_of(batch)
        if torch.is_inference_mode_enabled():
            raise FedsketchError("gradients cannot be clipped under torch.inference_mode(); torch.no_grad() is fine")
        if [id(p) for p in self._model.parameters() if p.requires_grad] != list(map(id, self.parameters.values())):
            raise FedsketchError("the model's trainable parameters were replaced or frozen: make a new Clipper")
        if size == 0:
            return
        self._calls[size > 1] += 1
        kind = (sum(x[0].numel() for x in tensors_of(batch)).bit_length(), sketch.layout.cells)
        if self._calls[size > 1] in _CHECKED_CALLS or (self._batchable and size > 1 and kind not in self._fitting):
            with checks.refusing_changes(self._model), checks.same_draws(self.device):
                self._try_out(batch, sketch, kind, held)
        passes = math.ceil(size / (self._microbatch or self._fitting.get(kind, size)))
        for i in range(passes):
            self._run_microbatch(take(batch, slice(i * size // passes, (i + 1) * size // passes)), sketch, use)

    def _try_out(self, batch: Batch, sketch: FactoredSketch, kind: tuple, held: Callable[[Pass], int]) -> None:
        """Checks the model on a few examples and measures them; the next real microbatch is then checked too."""
        size, one = size_of(batch), take(batch, [0])
        versions = [x._version for x in tensors_of(one)]
        checks.refuse_hidden_graphs(losses_of(self._model, self._loss_fn, one))
        self._changes_batch |= versions != [x._version for x in tensors_of(one)]
        if size == 1 or self._microbatch == 1:
            return
        # A size that no other axis has leaves no doubt about which one is the batch.
        lengths = {length for x in tensors_of(batch) for length in x.shape[1:]}
        count = min(next((n for n in (3, 5, 2) if n not in lengths), 7), self._microbatch or size, size)
        self._batchable, doubts = True, []
        self._unproven.clear()
        self._axes.clear()
        try:
            saved = SavedBytes(self._model)
            recorder, losses = self._record(take(batch, list(range(count))), sketch, counting=saved)
            with torch.autocast(self.device.type, enabled=False):
                values = held(self._pass(recorder, losses, lambda *_: None))
            self._fitting[kind] = saved.examples_that_fit(count, values, self.device)
            count = max(count, self._microbatch or self._fitting[kind])
        except Unbatchable as reason:
            doubts.append(str(reason))
        try:
            checks.refuse_mixed_losses(self._model, self._loss_fn, take(batch, slice(count)), self.device)
        except Unbatchable as reason:
            doubts.append(str(reason))
        if doubts:
            self._give_up(doubts[0])

    def _give_up(self, reason: str) -> None:
        """Until the next trial."""
        self._batchable = False
        if not self._warned:
            self._warned = True
            warnings.warn(f"{reason}, so each example gets a pass of its own: correct, but slow", stacklevel=2)

    def _record(
        self,
        batch: Batch,
        sketch: FactoredSketch,
        keep_inputs: bool = False,
        counting: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Recorder, Tensor]:
        if any(p._backward_hooks for p in self.parameters.values()):
            raise Unbatchable("a parameter has a hook on its gradient")
        recorder = Recorder(self.parameters, sketch, size_of(batch), self._axes)
        recorder.inputs, recorder.counting = [] if keep_inputs else None, counting
        saving = (
            torch.autograd.graph.saved_tensors_hooks(counting, lambda x: x) if counting else contextlib.nullcontext()
        )
        with saving, hooks(recorder, self._watched), recorder:
            return recorder, losses_of(self._model, self._loss_fn, batch)

    def _pass(
        self,
        recorder: Recorder,
        losses: Tensor,
        watch: Callable[[Site, Tensor], None],
        then: Callable[[], None] = lambda: None,
    ) -> Pass:
        def backward(receive: Receive, again: bool) -> None:
            def at_site(site: Site, gradient: Tensor, saved: Sequence[Tensor]) -> None:
                watch(site, gradient)
                for part, term in real_terms(site.terms(gradient, *saved)):
                    receive(part, term)

            recorder.backward(losses, torch.ones_like(losses), at_site, again)
            then()

        return Pass(losses.detach(), recorder.uses, backward)

    def _checked_pass(self, batch: Batch, sketch: FactoredSketch) -> Pass:
        """A new trace is checked, and again when a site that had no gradient, as under a zero layer, gets one."""
        # The batch may have to run again, so a model that writes to it gets a copy.
        recorder, losses = self._record(mapped(batch, torch.clone) if self._changes_batch else batch, sketch)
        trace, awake = tuple(recorder.trace), set()
        autocast = torch.autocast(
            self.device.type, torch.get_autocast_dtype(self.device.type), torch.is_autocast_enabled(self.device.type)
        )
        if recorder.size == 1:
            return self._pass(recorder, losses, lambda *_: None)

        def watch(site: Site, gradient: Tensor) -> None:
            if site.number in self._unproven.get(trace, ()) and gradient.any():
                awake.add(site.number)

        def check() -> None:
            if awake or trace not in self._unproven:
                with autocast:
                    checked, unproven = checks.require_separate_examples(
                        lambda b, keep: self._record(b, sketch, keep), batch, self.device
                    )
                self._unproven[checked] = unproven & self._unproven.get(checked, unproven)
                awake.clear()

        return self._pass(recorder, losses, watch, check)

    def _run_microbatch(self, batch: Batch, sketch: FactoredSketch, use: Callable[[Pass], None]) -> None:
        def without_autocast(examples: Pass) -> None:
            with torch.autocast(self.device.type, enabled=False):
                use(examples)

        if self._batchable:
            try:
                return without_autocast(self._checked_pass(batch, sketch))
            except Unbatchable as reason:
                self._give_up(str(reason))
        for i in range(size_of(batch)):
            without_autocast(self._general_pass(take(batch, [i]), sketch))

    def _general_pass(self, example: Batch, sketch: FactoredSketch) -> Pass:
        """Ordinary autograd on one example."""
        loss = losses_of(self._model, self._loss_fn, example)
        found: dict[str, Tensor] = {}
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss.sum(), list(self.parameters.values()), allow_unused=True)
            found = {name: x.to_dense() for name, x in zip(self.parameters, gradients, strict=True) if x is not None}

        def backward(receive: Receive, again: bool) -> None:
            for name, gradient in found.items():
                for part, term in formed_terms(sketch.parts[name], gradient[None]):
                    receive(part, term)

        return Pass(loss.detach(), Counter(part for name in found for part in sketch.parts[name]), backward)
