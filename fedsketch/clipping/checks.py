"""Checks, by running it, that a model keeps its examples apart.

Clipping bounds an example's effect only if its terms depend on that example alone. A plain violation
is refused. A doubt raises Unbatchable, and each example then gets a pass of its own, which is sound
for any model. The checks draw nothing from the caller's random stream.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn, losses_of, mapped, size_of, take, tensors_of
from fedsketch.clipping.recorder import Recorder, Site, Unbatchable
from fedsketch.errors import FedsketchError


def same_draws(device: torch.device) -> contextlib.AbstractContextManager:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [], device_type="cuda")


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def _differ(a: Tensor, b: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    """NaN differs from a number, so that one example's NaN is seen when it reaches another."""
    if a.shape != b.shape:
        return True
    a, b = a.double(), b.double()
    finite = a.isfinite()
    if not torch.equal(finite, b.isfinite()):
        return True
    return bool((a - b)[finite].norm() > tolerance * a[finite].norm() + floor)


def refuse_mixed_losses(model: nn.Module, loss_fn: LossFn, batch: Batch, device: torch.device) -> None:
    """Each example must have the same loss in the batch as alone."""

    def losses(examples: Batch) -> Tensor:
        return losses_of(model, loss_fn, mapped(examples, torch.clone)).detach()

    def mixed() -> bool:
        together = losses(batch)
        alone = torch.cat([losses(take(batch, [i])) for i in range(size_of(batch))])
        # Kernels round differently at another batch size, and by far more in reduced precision.
        return _differ(together, alone, 0.05, 1e-3)

    with same_draws(device):
        is_random = _differ(losses(batch), losses(batch), 0)
        with _evaluating(model) if is_random else contextlib.nullcontext():
            if (is_random and _differ(losses(batch), losses(batch), 0)) or not mixed():
                return
    raise FedsketchError(
        "examples mix: one's loss changes with the rest of the batch. Look for a mean, a count or a "
        "normalisation across the batch, in the model or in loss_fn"
    )


def require_separate_examples(
    record: Callable[[Batch, bool], tuple[Recorder, Tensor]], batch: Batch, device: torch.device
) -> Recorder:
    """Row i of every tapped layer must belong to example i, forwards and backwards."""
    size = size_of(batch)
    with same_draws(device):
        recorder, losses = record(mapped(batch, torch.clone), True)
    # Backwards: the loss of some examples sends exactly no gradient to the rows of the others.
    some = torch.randperm(size, generator=torch.Generator()).to(losses.device) < size // 2
    for silent in (some, ~some):

        def expect_zeros(site: Site, gradient: Tensor, _: Sequence[Tensor], silent: Tensor = silent) -> None:
            if (gradient.reshape(size, -1)[silent].abs() > 0).any():
                raise Unbatchable(f"the rows at {site.name!r} are not the examples of the batch")

        recorder.backward(losses, (~silent).to(losses.dtype), expect_zeros, again=True)
    losses = losses.detach()
    # Forwards: with the same shapes and random draws, replacing the other examples changes nothing.
    for kept in (0, size - 1):
        with same_draws(device):
            copies, copied_losses = record(take(batch, [kept] * size), True)
        seen = [*(recorder.inputs or []), ("the loss", losses)]
        again = [*(copies.inputs or []), ("the loss", copied_losses.detach())]
        if len(seen) != len(again):
            raise Unbatchable("which layers run depends on the data")
        for (name, x), (_, y) in zip(seen, again, strict=True):
            if _differ(x[kept], y[kept], 1e-2 if x.element_size() == 2 else 1e-5):
                raise Unbatchable(f"what reaches {name!r} depends on the rest of the batch")
    return recorder


def values_per_example(batch: Batch) -> int:
    return sum(x[0].numel() for x in tensors_of(batch))
