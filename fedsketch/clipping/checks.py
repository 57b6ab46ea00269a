"""Checks, by running it, that a model keeps its examples apart.

Clipping bounds an example's effect only if its terms depend on that example alone. A plain violation
is refused. A doubt raises Unbatchable, and each example then gets a pass of its own, which is sound for
any model that keeps no state. These are tests on the data at hand, and not a proof.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn, losses_of, mapped, size_of, take
from fedsketch.clipping.generators import ConstantDraws, GlobalDraws, own_generators, states_outside_torch
from fedsketch.clipping.parts import Unbatchable
from fedsketch.clipping.recorder import Recorder, Site
from fedsketch.clipping.shared_draws import require_own_draws
from fedsketch.errors import FedsketchError

_REPEATS = 12  # of a difference, before it is taken for mixing. A rare draw, as of a layer to skip, would not repeat


@contextlib.contextmanager
def _failure_is_a_doubt() -> Iterator[None]:
    """The checks run a model in ways of their own, as in eval mode. It need not take them all."""
    try:
        yield
    except (FedsketchError, Unbatchable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unbatchable(f"the model fails in the checks that its examples stay apart ({error!r})") from error


def _tolerance_across_sizes(model: nn.Module, device: torch.device) -> tuple[float, float]:
    """Kernels round differently at another batch size, and by far more in reduced precision."""
    tf32 = device.type == "cuda"  # cuDNN's default
    halves = torch.is_autocast_enabled(device.type) or any(p.element_size() < 4 for p in model.parameters())
    return 0.3 if halves else 0.05, 1e-3 if halves or tf32 else 1e-6


def same_draws(device: torch.device) -> contextlib.AbstractContextManager:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [], device_type="cuda")


def generator_states(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def differ(a: Tensor, b: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    """NaN differs from a number, so that one example's NaN is seen when it reaches another."""
    if a.shape != b.shape:
        return True
    a, b = a.to_dense().double(), b.to_dense().double()
    finite = a.isfinite()
    if not torch.equal(finite, b.isfinite()):
        return True
    return bool((a - b)[finite].norm() > tolerance * a[finite].norm() + floor)


def refuse_hidden_graphs(losses: Tensor) -> None:
    """A reentrant checkpoint builds its graph only inside `backward()`, where no gradient can be asked of it."""
    nodes, seen = [losses.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                raise FedsketchError("the model uses reentrant checkpointing: turn it off, or set use_reentrant=False")
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]


@_failure_is_a_doubt()
def refuse_mixed_losses(model: nn.Module, loss_fn: LossFn, batch: Batch, device: torch.device) -> None:
    """The first, the middle and the last example must each have the same loss in the batch as alone.

    This also looks at the draws that do not show in torch's global generator.
    """
    picks, constant = sorted({0, size_of(batch) // 2, size_of(batch) - 1}), ConstantDraws()
    own, tolerance = own_generators(model), _tolerance_across_sizes(model, device)
    states = states_outside_torch(own)

    def losses(examples: Batch) -> Tensor:
        with constant:
            return losses_of(model, loss_fn, mapped(examples, torch.clone)).detach()

    def together_and_alone() -> Tensor:
        return torch.stack([losses(batch)[picks], torch.cat([losses(take(batch, [i])) for i in picks])])

    def is_cleared() -> bool:
        """False if the loss is random."""
        if differ(losses(take(batch, picks)), losses(take(batch, picks)), 1e-5):
            return False
        together, alone = together_and_alone()
        if not differ(alone, together, *tolerance):
            return True
        together, alone = both = together_and_alone()  # what a loss remembers of the last pass now repeats too
        if not differ(alone, together, *tolerance) or any(
            differ(both, together_and_alone(), 1e-5) for _ in range(_REPEATS)
        ):
            return False
        place = _mixing_place(model, losses, batch, picks[int((together - alone).abs().nan_to_num(torch.inf).argmax())])
        raise FedsketchError(
            f"examples mix in {place}: one's loss changes with the rest of the batch. Look for a mean, a count or a "
            "normalisation across the batch, or a loss that compares examples"
        )

    if not is_cleared():
        with evaluating(model):
            if not is_cleared():
                raise Unbatchable("the loss is random even in eval mode, and cannot be checked")
    if states_outside_torch(own) != states:
        raise Unbatchable("the model draws from NumPy or Python, perhaps once for all the examples of a batch")
    if constant.has_own_generator:
        require_own_draws(partial(losses_of, model, loss_fn), batch)


def _mixing_place(model: nn.Module, run: Callable[[Batch], Tensor], batch: Batch, example: int) -> str:
    """The innermost module that gives an example another output in the batch than alone, for the same input."""

    def watch(examples: Batch, row: int) -> dict[str, list[Tensor | None]]:
        seen: dict[str, list[Tensor | None]] = {}

        def row_of(value: Any) -> Tensor | None:
            value = value[0] if isinstance(value, tuple | list) and value else value
            return (
                value[row].detach().clone()
                if isinstance(value, Tensor) and value.shape[:1] == (size_of(examples),)
                else None
            )

        with contextlib.ExitStack() as stack:
            for name, module in model.named_modules():
                label = f"layer {name or 'model'!r} ({type(module).__name__})"

                def note(_: nn.Module, inputs: tuple, out: Any, label: str = label) -> None:
                    seen.setdefault(label, [row_of(inputs), row_of(out)])

                stack.enter_context(module.register_forward_hook(note))
            run(examples)
        return seen

    together, alone = watch(batch, example), watch(take(batch, [example]), 0)
    for label, tensors in together.items():
        pairs = zip(tensors, alone.get(label, tensors), strict=True)
        if [a is not None and b is not None and differ(a, b, 0.01, 1e-6) for a, b in pairs] == [False, True]:
            return label
    return "loss_fn"


@_failure_is_a_doubt()
def require_separate_examples(
    record: Callable[[Batch, bool], tuple[Recorder, Tensor]],
    batch: Batch,
    device: torch.device,
    every_pair: bool = False,
) -> tuple[tuple, set[int]]:
    """Row i of every tapped layer must belong to example i, forwards and backwards.

    With `every_pair` it takes more backward passes, and finds even two examples that only swap their rows.
    Returns the pass's trace, and the sites that had no gradient, of which nothing has been shown.
    """
    size = size_of(batch)
    with same_draws(device), GlobalDraws():
        recorder, losses = record(mapped(batch, torch.clone), True)
    # Backwards: the loss of some examples sends exactly no gradient to the rows of the others.
    unproven = set(range(len(recorder.trace)))
    ranks = torch.randperm(size, generator=torch.Generator()).to(losses.device)
    halves = [ranks & 2**bit > 0 for bit in range((size - 1).bit_length())] if every_pair else [ranks < size // 2]
    halves += [~half for half in halves]
    for silent in halves:

        def expect_zeros(site: Site, gradient: Tensor, _: Sequence[Tensor], silent: Tensor = silent) -> None:
            active = (gradient.abs() > 0).reshape(size, -1).any(1)
            if active[silent].any():
                raise Unbatchable(f"the rows at {site.name!r} are not the examples of the batch")
            if active.any():
                unproven.discard(site.number)

        recorder.backward(losses, (~silent).to(losses.dtype), expect_zeros, silent is not halves[-1])
    # Forwards: with the same shapes and random draws, replacing the other examples changes nothing.
    seen = [*(recorder.inputs or []), ("the loss", losses.detach())]
    for kept in (0, -1):
        with same_draws(device), GlobalDraws():
            copies, losses = record(take(batch, [kept] * size), True)
        others = [*(copies.inputs or []), ("the loss", losses.detach())]
        if len(seen) != len(others):
            raise Unbatchable("which layers run depends on the data")
        coarse = any(x.element_size() == 2 for _, x in seen)
        for (name, x), (_, y) in zip(seen, others, strict=True):
            # Inputs that are padded to the longest in the batch differ in shape; the loss speaks for those.
            if x.shape == y.shape and differ(x[kept], y[kept], 1e-2 if coarse else 1e-5):
                raise Unbatchable(f"what reaches {name!r} depends on the rest of the batch")
        del copies, losses
    return tuple(recorder.trace), unproven
