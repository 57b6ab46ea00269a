"""The two ways to get examples' terms from a model: many in one pass by the rules, or one by ordinary autograd."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor, nn

from fedsketch.clipping.axes import Axes
from fedsketch.clipping.batches import Batch, LossFn, losses_of, mapped, size_of, take, tensors_of
from fedsketch.clipping.layers.custom import hooks, watched_modules
from fedsketch.clipping.model import refuse_mixing_modules, trainable
from fedsketch.clipping.owners import Owners
from fedsketch.clipping.parts import Unbatchable, formed_terms, real_terms
from fedsketch.clipping.recorder import Recorder, Site
from fedsketch.clipping.terms import Term
from fedsketch.clipping.weights import Weights
from fedsketch.sketch.factored import FactoredSketch, Part

Receive = Callable[[Part, Term], None]


@dataclass(frozen=True)
class Pass:
    """A forward pass. `backward(receive, again)` hands out its terms, `uses[part]` of them at most for a part."""

    losses: Tensor
    uses: Counter[Part]
    backward: Callable[[Receive, bool], None]

    @classmethod
    def of(cls, losses: Tensor, terms: Collection[tuple[Part, Term]]) -> "Pass":
        """For terms that are known already."""

        def backward(receive: Receive, again: bool) -> None:
            for part, term in terms:
                receive(part, term)

        return cls(losses.detach(), Counter(part for part, _ in terms), backward)


class Passes:
    """Runs a model. Whether its examples may share a pass is for the caller to check."""

    functional: ModuleType = nn.functional  # where the rules take their kernels from

    def __init__(self, model: nn.Module, loss_fn: LossFn) -> None:
        refuse_mixing_modules(model)
        self.model, self.loss_fn, self.parameters = model, loss_fn, trainable(model)
        self.axes: Axes = {}  # learned from the first pass after they are cleared
        self.follows_rows = False  # which costs more, and is for models that move them about
        self._hooks = partial(hooks, modules=watched_modules(model))

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def record(
        self,
        batch: Batch,
        sketch: FactoredSketch,
        keep_inputs: bool = False,
        counting: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Recorder, Tensor]:
        """A forward pass under the rules, and its losses. `counting` sees each tensor that autograd saves."""
        if any(p._backward_hooks for p in self.parameters.values()):
            raise Unbatchable("a parameter has a hook on its gradient")
        size = size_of(batch)
        owners = Owners(tensors_of(batch)) if self.follows_rows and size > 1 else None
        recorder = Recorder(Weights(self.parameters, sketch), size, self.axes, self._hooks, self.functional, owners)
        recorder.inputs, recorder.counting = [] if keep_inputs else None, counting
        saving = (
            torch.autograd.graph.saved_tensors_hooks(counting, lambda x: x) if counting else contextlib.nullcontext()
        )
        with saving, recorder.watching():
            return recorder, losses_of(self.model, self.loss_fn, batch)

    def learn_axes(self, few: Batch, sketch: FactoredSketch) -> None:
        """Tells a constant whose length happens to be a multiple of the batch's from an input, by one more example."""
        more, constants = take(few, [*range(size_of(few)), 0]), Axes()
        while True:
            self.axes = own = dict(constants)
            guesses, found = self.record(mapped(few, torch.clone), sketch)[0].guesses, Axes()
            if guesses.doubtful:
                self.axes = dict(constants)
                found = guesses.constants(self.record(mapped(more, torch.clone), sketch)[0].guesses)
            if found.keys() <= constants.keys():
                self.axes = own
                return
            constants |= found

    def alone(self, example: Batch, sketch: FactoredSketch) -> Pass:
        """Ordinary autograd on one example."""
        loss = losses_of(self.model, self.loss_fn, example)
        found: dict[str, Tensor] = {}
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss.sum(), list(self.parameters.values()), allow_unused=True)
            found = {name: x.to_dense() for name, x in zip(self.parameters, gradients, strict=True) if x is not None}

        def backward(receive: Receive, again: bool) -> None:
            for name, gradient in found.items():
                for part, term in formed_terms(sketch.parts[name], gradient[None]):
                    receive(part, term)

        return Pass(loss.detach(), Counter(part for name in found for part in sketch.parts[name]), backward)


def recorded_pass(
    recorder: Recorder,
    losses: Tensor,
    watch: Callable[[Site, Tensor], None] = lambda *_: None,
    then: Callable[[], None] = lambda: None,
) -> Pass:
    """`watch` sees each site's output gradient, and `then` is called after each backward pass."""

    def backward(receive: Receive, again: bool) -> None:
        def at_site(site: Site, gradient: Tensor, saved: Sequence[Tensor]) -> None:
            watch(site, gradient)
            for part, term in real_terms(site.terms(gradient, *saved)):
                receive(part, term)

        recorder.backward(losses, torch.ones_like(losses), at_site, again)
        then()

    return Pass(losses.detach(), recorder.uses, backward)
