"""State that a forward pass changes: a cache, a counter, or the vectors of a power iteration.

Claim: no example reaches it, and neither does the number of passes, which follows the size of the batch. Each pass over
real examples gets a copy of the same state, which is then thrown away (`HeldState`). The model's own moves only once
for each step, by a pass over made-up examples (`SteppedState`).

State that is meant to follow the examples, such as a running mean, would thus not do its job. It is refused.
"""

import contextlib
import itertools
from collections.abc import Collection, Hashable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedsketch.clipping import checks
from fedsketch.clipping.batches import Batch, LossFn, form_of, mapped, size_of, take, tensors_of
from fedsketch.clipping.generators import GlobalDraws, same_draws_outside_torch
from fedsketch.clipping.isolation import restored
from fedsketch.clipping.made_up import examples_like
from fedsketch.clipping.model import refuse_mixing_modules
from fedsketch.clipping.writes import (
    Bindings,
    Changes,
    NotUndone,
    Slot,
    held_in,
    left_as_found,
    name_of,
    undone,
    values_differ,
    version_of,
    writes_undone,
)
from fedsketch.errors import FedsketchError

_CHECKED_CALLS = (1, 16, 256, 4096, 65536)
_PASSES = 4  # that a counter is given to show itself
_ROWS, _MOST_ROWS = 2, 64  # in a trial pass, and in one that looks for what only some examples change


def _differing(first: Changes, second: Changes) -> set[Slot]:
    return {
        slot
        for slot in first | second
        if values_differ(*(changes[slot] if slot in changes else held_in(slot) for changes in (first, second)))
    }


def _carries_examples(model: nn.Module, slots: Collection[Slot]) -> FedsketchError:
    is_norm = any(isinstance(module, _NormBase) for module, _ in slots)
    advice = "put the layer in eval mode, or use fedsketch.replace_batch_norm" if is_norm else "fix it from public data"
    return FedsketchError(
        f"the forward pass changes {name_of(model, slots)!r} by the examples, which would carry them into later ones "
        f"and into the stored model: {advice}"
    )


def _changes(model: nn.Module, loss_fn: LossFn, batch: Batch, seed: int = 0) -> Changes | None:
    """What a pass would change, or None if the model fails on the batch."""
    trainable: dict[Tensor, int] = {p: p._version for p in model.parameters() if p.requires_grad}
    device = tensors_of(batch)[0].device
    try:
        with checks.same_draws(device), same_draws_outside_torch(), left_as_found(model) as changes:
            torch.default_generator.manual_seed(seed)
            loss_fn(model, mapped(batch, torch.clone))
    except NotUndone:
        raise
    except Exception:  # if the batch is real, its own pass will say why
        return None
    if written := [
        slot
        for slot in changes
        if (p := held_in(slot)) is not None and trainable.get(p, version_of(p)) != version_of(p)
    ]:
        raise FedsketchError(
            f"the forward pass changes {name_of(model, written)!r}, which is being trained: do that after the "
            "optimizer's step, or use a parametrization"
        )
    return changes


def _made_up(like: Batch, count: int = _ROWS, seed: int = 0) -> Batch:
    return examples_like(like, count, torch.Generator().manual_seed(seed))


def _others(rows: Batch, batch: Batch) -> tuple[Batch, Batch]:
    """As many other examples, made up and real. A model may fail on the first kind."""
    return _made_up(rows, size_of(rows)), take(batch, [-1] * size_of(rows))


def moving_state(model: nn.Module, loss_fn: LossFn, batch: Batch, count: int = _ROWS) -> set[Slot]:
    """What a pass over the batch's first `count` examples writes to. It is refused if its values depend on theirs."""
    rows = take(batch, slice(count))
    first = _changes(model, loss_fn, rows)
    if not first:
        return set()
    again = _changes(model, loss_fn, rows)
    by_chance = set() if again is None else _differing(first, again)
    for others in _others(rows, batch):
        second = _changes(model, loss_fn, others)
        if second is not None and (carried := _differing(first, second) - by_chance):
            raise _carries_examples(model, carried)
    return set(first)


def refuse_state_of_examples(model: nn.Module, loss_fn: LossFn, like: Batch) -> None:
    """Reads only the form of `like`."""
    moving_state(model, loss_fn, _made_up(like, seed=1))


def refuse_memory(model: nn.Module, loss_fn: LossFn, batch: Batch, is_held: bool = True) -> None:
    """The losses must depend neither on the examples of earlier passes nor on their number.

    Plain attributes could tell of both, and so could the buffers of a module whose state `is_held` by no one.
    """
    rows, device = take(batch, slice(_ROWS)), tensors_of(batch)[0].device

    def losses(examples: Batch) -> Tensor:
        with checks.same_draws(device), same_draws_outside_torch(), GlobalDraws():
            return loss_fn(model, mapped(examples, torch.clone)).detach()

    def after(*earlier: Batch, holds: bool = False) -> Tensor | None:
        with contextlib.suppress(Exception), left_as_found(model):
            for examples in earlier:
                with undone(model) if holds else contextlib.nullcontext():
                    losses(examples)
            return losses(rows)
        return None

    def is_changed(first: Tensor | None, other: Tensor | None, tolerance: float = 1e-5) -> bool:
        return first is not None and other is not None and checks.differ(first, other, tolerance)

    with restored(model, with_weights=False) as keeps_state, contextlib.suppress(Exception):
        has_memory = False
        with undone(model) if is_held else contextlib.nullcontext():
            losses(rows)
        has_memory = keeps_state()
    if not has_memory or is_changed(first := after(rows), after(rows), 1e-6):
        return
    if any(is_changed(first, after(others)) for others in _others(rows, batch)):
        raise FedsketchError(
            "the model or its loss keeps something of one batch in an attribute, and the next one's loss depends on "
            "it. That would carry examples into later ones: reset it at the start of each pass"
        )
    if is_changed(after(rows, holds=is_held), after(*[rows] * _PASSES, holds=is_held)):
        raise FedsketchError(
            "the model or its loss counts its passes in an attribute, and the loss depends on that. Their number "
            "follows the size of the batches: make it a buffer of the model, which moves once for each step"
        )


class HeldState:
    """Inside `holding`, each call of `loss` finds the model's state as it was, and so does whoever comes afterwards."""

    def __init__(self, model: nn.Module, loss_fn: LossFn) -> None:
        self._model, self._loss_fn, self._calls = model, loss_fn, 0
        self._checked_modes: set[tuple[bool, ...]] = set()
        self._moving: set[Slot] = set()
        self._replaced: set[Slot] = set()  # the buffers that this call's passes have given another tensor
        self._bindings: Bindings | None = None
        self._weights: dict[Tensor, Tensor] = {}  # the parameters that a pass writes to, and their own data

    @contextlib.contextmanager
    def holding(self, batch: Batch) -> Iterator[None]:
        """For all the passes over a batch that is not empty."""
        model, self._calls = self._model, self._calls + 1
        modes = tuple(module.training for module in model.modules())
        is_checked = modes not in self._checked_modes or self._calls in _CHECKED_CALLS
        if is_checked:
            self._checked_modes.discard(modes)  # so that a refusal stands
            refuse_mixing_modules(model)
            self._moving |= moving_state(model, self._loss_fn, batch)
            refuse_memory(model, self._loss_fn, batch)
            self._checked_modes.add(modes)
        try:
            with writes_undone(model, is_checked, self._moving) as written, self._lending():
                yield
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
            self._refuse_need_for_company(batch, error)
            raise
        owners = {module for module, _ in self._moving}
        if new := (written.keys() - self._moving) | {slot for slot in self._replaced if slot[0] not in owners}:
            for start in range(0, size_of(batch), _MOST_ROWS):
                new |= moving_state(model, self._loss_fn, take(batch, slice(start, None)), _MOST_ROWS)
            self._moving |= new

    @contextlib.contextmanager
    def _lending(self) -> Iterator[None]:
        bindings = self._bindings = Bindings(self._model)
        self._weights = {p: p.data for p in map(held_in, self._moving) if isinstance(p, nn.Parameter)}
        self._replaced = set()
        try:
            yield
        finally:
            self._bindings = None
            bindings.put_back()
            for p, data in self._weights.items():
                p.data = data

    def _refuse_need_for_company(self, batch: Batch, error: Exception) -> None:
        if isinstance(error, FedsketchError | torch.OutOfMemoryError) or size_of(batch) == 1:
            return
        if _changes(self._model, self._loss_fn, take(batch, [0])) is not None:
            return
        if any(_changes(self._model, self._loss_fn, some) is not None for some in (take(batch, slice(3)), batch)):
            raise FedsketchError(
                f"the model or its loss takes this batch but fails on one example alone, as a sample may be: {error}. "
                "Look for a squeeze() with no axis, a fixed batch size, or a loss that compares examples"
            ) from error

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if self._bindings is None:
            return self._loss_fn(model, batch)
        if self._moving:
            self._lend_buffers(self._bindings)
            for p, data in self._weights.items():
                p.data = data.clone()
        try:
            return self._loss_fn(model, batch)
        finally:
            self._lend_buffers(self._bindings)  # for a checkpoint, which runs the pass again

    def _lend_buffers(self, bindings: Bindings) -> None:
        """Of each module that has state, since one buffer may tell when another is due."""
        self._replaced.update(bindings.put_back())
        owners = {module for module, _ in self._moving}
        # Not for the eyes of those who watch the model's own functions.
        with torch._C.DisableTorchFunction():
            for (module, name), x in bindings.buffers.items() if owners else ():
                if module in owners and x is not None:
                    module._buffers[name] = x.detach().clone()


def may_have_state(model: nn.Module) -> bool:
    """Whether it has a buffer or a frozen parameter. One that a pass adds is a cache."""
    return any(not x.requires_grad for x in itertools.chain(model.buffers(), model.parameters()))


class SteppedState:
    """Moves a model's buffers and frozen parameters as one forward pass for each step would."""

    def __init__(self, model: nn.Module, loss_fn: LossFn) -> None:
        self._model, self._loss_fn = model, loss_fn
        self._like: Batch | None = None  # the first form that the model took, with no rows
        self._tried: set[Hashable] = set()
        self._is_cache: dict[Slot, bool] = {}
        self._quiet_modes: set[tuple[bool, ...]] = set()  # in which the last pass moved nothing
        self._steps = 0

    def step_to(self, steps: int, like: Batch) -> None:
        """Reads only the form of `like`, and keeps nothing in the model that depends on it."""
        if self._like is None and form_of(like) not in self._tried and may_have_state(self._model):
            self._tried.add(form_of(like))
            if _changes(self._model, self._loss_fn, _made_up(like)) is not None:
                self._like = take(like, [])
        while self._like is not None and self._steps < steps:
            self._steps += 1
            modes = tuple(module.training for module in self._model.modules())
            if modes not in self._quiet_modes or self._steps in _CHECKED_CALLS:
                (self._quiet_modes.discard if self._step(self._like) else self._quiet_modes.add)(modes)

    def _step(self, like: Batch) -> bool:
        """Whether anything moved."""
        changes = _changes(self._model, self._loss_fn, _made_up(like), self._steps) or {}
        if changes.keys() - self._is_cache.keys():
            caches = self._caches(changes, like)
            self._is_cache |= {slot: self._is_cache.get(slot, False) or slot in caches for slot in changes}
        has_moved = False
        for slot, x in changes.items():
            own = None if self._is_cache[slot] else held_in(slot)
            if own is not None and x is not None and own.shape == x.shape and not own.requires_grad:
                own.data.copy_(x)
                has_moved = True
        return has_moved

    def _caches(self, changes: Changes, like: Batch) -> set[Slot]:
        """What follows the examples' lengths, which may be private, or their values."""
        shapes = {slot: [getattr(x, "shape", None) for x in (new, held_in(slot))] for slot, new in changes.items()}
        caches = {slot for slot, (new, old) in shapes.items() if new != old or new is None}
        for others in (_made_up(like, seed=1), *_of_other_lengths(like)) if caches != changes.keys() else ():
            found = _changes(self._model, self._loss_fn, others, self._steps)
            caches |= set() if found is None else _differing(changes, found)
        return caches


def _of_other_lengths(like: Batch) -> Iterator[Batch]:
    """Made-up examples in which all the axes of one length are shorter by one, or by half. A 1 becomes a 2."""
    for length in {length for x in tensors_of(like) for length in x.shape[1:]}:
        for other in {length - 1, length // 2} if length > 1 else {length + 1}:

            def resized(x: Tensor, length: int = length, other: int = other) -> Tensor:
                return x.new_empty(0, *(other if n == length else n for n in x.shape[1:]))

            yield _made_up(mapped(like, resized))
