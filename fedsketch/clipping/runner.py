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
from fedsketch.clipping.model import refuse_mixing_modules, trainable
from fedsketch.clipping.recorder import Recorder, Site, Unbatchable, formed_terms, real_terms
from fedsketch.clipping.terms import Term
from fedsketch.sketch.factored import FactoredSketch, Part

Receive = Callable[[Part, Term], None]
_CHECKED_CALLS = (1, 16, 256, 4096, 65536)  # what a model does may change as it trains
# A CPU microbatch may take this many bytes, or this many times the model's: each pass reads all the weights.
_CPU_BUDGET, _CPU_BUDGET_IN_MODELS = 1 << 27, 3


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
        self._axes: dict[str, int] = {}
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
        if size == 0:
            return
        self._calls[size > 1] += 1
        kind = (sum(x[0].numel() for x in tensors_of(batch)).bit_length(), sketch.layout.cells)
        due = self._calls[size > 1] in _CHECKED_CALLS
        if due or (self._batchable and size > 1 and kind not in self._fitting):
            with checks.refusing_changes(self._model):
                self._try_out(batch, sketch, kind, held)
        passes = math.ceil(size / (self._microbatch or self._fitting.get(kind, size)))
        for i in range(passes):
            self._run_microbatch(take(batch, slice(i * size // passes, (i + 1) * size // passes)), sketch, use)

    def _try_out(self, batch: Batch, sketch: FactoredSketch, kind: tuple, held: Callable[[Pass], int]) -> None:
        """Checks the model on a few examples and measures them; the first real microbatch is then checked too."""
        size = size_of(batch)
        if size == 1 or self._microbatch == 1:
            with checks.same_draws(self.device):
                losses_of(self._model, self._loss_fn, take(batch, [0]))
            return
        # A size that no other axis has leaves no doubt about which one is the batch.
        lengths = {length for x in tensors_of(batch) for length in x.shape[1:]}
        trial = take(batch, slice(min(next((n for n in (3, 2, 5) if n not in lengths), 7), self._microbatch or size)))
        try:
            if self._batchable:
                self._fitting[kind] = self._examples_that_fit(trial, sketch, held)
            doubt = None
        except Unbatchable as reason:
            doubt = reason
        count = max(self._microbatch or self._fitting.get(kind, 0), size_of(trial))
        checks.refuse_mixed_losses(self._model, self._loss_fn, take(batch, slice(count)), self.device)
        self._unproven.clear()
        if doubt:
            self._give_up(doubt)

    def _examples_that_fit(self, trial: Batch, sketch: FactoredSketch, held: Callable[[Pass], int]) -> int:
        weights = {p.untyped_storage().data_ptr(): p.nbytes for p in self._model.parameters()}
        saved: dict[int, int] = {}

        def count(x: Tensor) -> Tensor:
            if not x.is_sparse and x.untyped_storage().data_ptr() not in weights:
                saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x.detach()

        with checks.same_draws(self.device):
            recorder, losses = self._record(mapped(trial, torch.clone), sketch, counting=count)
            with torch.autocast(self.device.type, enabled=False):
                each = 4 * held(self._pass(recorder, losses, lambda *_: None)) + sum(saved.values()) // size_of(trial)
        if self.device.type == "cuda":
            budget = (torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)) // 2
        else:
            budget = max(_CPU_BUDGET, _CPU_BUDGET_IN_MODELS * sum(weights.values()))
        return max(2, budget // max(each, 1))

    def _give_up(self, reason: Unbatchable) -> None:
        self._batchable = False
        warnings.warn(f"{reason}, so each example gets a pass of its own: correct, but slow", stacklevel=2)

    def _record(
        self,
        batch: Batch,
        sketch: FactoredSketch,
        keep_inputs: bool = False,
        counting: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Recorder, Tensor]:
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
        recorder, losses = self._record(batch, sketch)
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
                self._give_up(reason)
        for i in range(size_of(batch)):
            without_autocast(self._general_pass(take(batch, slice(i, i + 1)), sketch))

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
