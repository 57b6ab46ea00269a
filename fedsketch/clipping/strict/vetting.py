"""Decides, on made-up examples and weights alone, whether examples may share a pass, and how many."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedsketch.clipping import checks, made_up
from fedsketch.clipping.axes import Axes
from fedsketch.clipping.batches import Batch, losses_of, mapped, take, telling_size, tensors_of
from fedsketch.clipping.generators import own_generators, states_outside_torch
from fedsketch.clipping.isolation import restored
from fedsketch.clipping.memory import SavedBytes
from fedsketch.clipping.parts import Unbatchable, real_terms
from fedsketch.clipping.passes import Pass, Passes, recorded_pass
from fedsketch.clipping.recorder import Site
from fedsketch.clipping.shared_draws import require_own_draws
from fedsketch.clipping.strict.exact import in_float64
from fedsketch.clipping.strict.kernels import Kernels
from fedsketch.clipping.strict.tracing import Exports, PlaceMatters, Tracer, require_own_results, require_same_bits
from fedsketch.clipping.terms import Formed
from fedsketch.sketch.factored import FactoredSketch

_TILE = 32  # kernels treat the rows beyond a multiple of their tile in another way
_DEALS = 3


def whole_tiles(examples: int) -> int:
    """The least width for a pass that holds this many."""
    return -(-examples // _TILE) * _TILE


@dataclass(frozen=True)
class Shape:
    """How every pass is run."""

    width: int  # examples
    kernels: Kernels
    axes: Axes

    @classmethod
    def alone(cls) -> "Shape":
        return cls(1, Kernels(torch.get_num_threads()), {})


def vet(passes: Passes, like: Batch, sketch: FactoredSketch, most: int) -> Shape:
    """For examples of the form of `like`, and passes of at most `most`.

    Raises FedsketchError for a model that plainly mixes examples, Unbatchable for one that may, and whatever the
    model raises.
    """
    model, random = passes.model, torch.Generator().manual_seed(0)
    with checks.same_draws(passes.device), made_up.weights(model, passes.loss_fn, like, random):
        few = made_up.examples_like(like, telling_size(like), random)
        own = own_generators(model)
        outside_torch = states_outside_torch(own)
        with restored(model) as keeps_state:
            checks.refuse_hidden_graphs(losses_of(model, passes.loss_fn, take(few, [0])))
            if most > 1:
                with contextlib.suppress(Unbatchable):  # a random loss, which the tracer can follow
                    checks.refuse_mixed_losses(model, passes.loss_fn, few, passes.device)
            if keeps_state():
                raise Unbatchable("the model keeps state from one call to the next")
        if states_outside_torch(own) != outside_torch:
            raise Unbatchable("the model draws from NumPy or Python, perhaps once for all the examples of a batch")
        width = min(most, _examples_that_fit(passes, few, sketch))
        width = width // _TILE * _TILE or 1 << width.bit_length() - 1
        if width == 1:
            return Shape.alone()
        examples = made_up.examples_like(like, 2 * width, random)
        kernels = _kernels_that_agree(passes, examples, width, sketch, random)
        full = take(examples, slice(width))
        with kernels.in_use():
            require_own_results(*(_trace(passes, take(examples, list(range(n))), sketch) for n in (width + 1, width)))
        require_own_draws(partial(losses_of, model, passes.loss_fn), full)
        _require_rows_are_examples(passes, full, sketch)
    return Shape(width, kernels, passes.axes)


def _examples_that_fit(passes: Passes, few: Batch, sketch: FactoredSketch) -> int:
    """Also learns the batch axes."""
    passes.learn_axes(few, sketch)
    saved, count = SavedBytes(passes.model), telling_size(few)
    recorder, losses = passes.record(mapped(few, torch.clone), sketch, counting=saved)
    doubles = sum(term.held for term in in_float64(recorded_pass(recorder, losses), slice(count)).values())
    return saved.examples_that_fit(count, 3 * doubles + recorder.most_recomputed(), passes.device, fixed=True)


def _kernels_that_agree(
    passes: Passes, examples: Batch, width: int, sketch: FactoredSketch, random: torch.Generator
) -> Kernels:
    """With these, an example gets the same bits in any place and any company."""

    def deal() -> tuple[Tracer, Tracer]:
        first, second = torch.randperm(2 * width, generator=random, device="cpu").split(width)
        pair = _trace(passes, take(examples, first), sketch), _trace(passes, take(examples, second), sketch)
        if pair[0].uneven:
            raise PlaceMatters(f"{pair[0].uneven} rounds the last values of each thread's share in another way")
        return pair

    for kernels in Kernels.choices(passes.device):
        try:
            with kernels.in_use(), kernels.products():
                first = deal()
                for _ in range(_DEALS - 1):
                    require_same_bits(first, deal())
            return kernels
        except PlaceMatters as error:
            reason = str(error)
    raise Unbatchable(reason)


def _trace(passes: Passes, batch: Batch, sketch: FactoredSketch) -> Tracer:
    """The model's kernels are traced one by one. Of ours, which may work in pieces, only the results count."""
    model, tensors = passes.model, tensors_of(batch)
    tracer = Tracer(tensors, (*model.parameters(), *(x for x in model.buffers() if x.is_floating_point())))

    def watched_loss(model: nn.Module, batch: Batch) -> Tensor:
        with Exports(tracer):
            return passes.loss_fn(model, batch)

    watched, taps = Passes(model, watched_loss), list[tuple[Site, Tensor, Sequence[Tensor]]]()
    watched.axes = passes.axes
    with tracer:
        recorder, losses = watched.record(batch, sketch)
        recorder.backward(losses, torch.ones_like(losses), lambda *tap: taps.append(tap), True)
    if tracer.doubt:
        raise Unbatchable(tracer.doubt)
    if not losses.isfinite().all():
        raise Unbatchable("the loss is not finite on made-up examples, so it cannot be checked")
    with torch.autocast(passes.device.type, enabled=False):
        terms = [each for site, gradient, saved in taps for each in real_terms(site.terms(gradient, *saved))]
    for part, term in in_float64(Pass.of(losses, terms), slice(None)).items():
        for values in [term.values] if isinstance(term, Formed) else [term.left, term.right]:
            tracer.note(f"the sketch of {part.block.name!r}", values)
    return tracer


def _require_rows_are_examples(passes: Passes, batch: Batch, sketch: FactoredSketch) -> None:
    """A layer that the made-up examples send only zeros back to shows nothing, and other weights could wake it."""
    _, unproven = checks.require_separate_examples(
        lambda examples, keep: passes.record(examples, sketch, keep), batch, passes.device
    )

    def refuse(site: Site, *_: object) -> None:
        if site.number in unproven:
            raise Unbatchable(f"made-up examples give {site.name!r} no gradient, so it cannot be checked")

    if unproven:
        recorder, losses = passes.record(batch, sketch)
        recorder.backward(losses, torch.ones_like(losses), refuse, False)
