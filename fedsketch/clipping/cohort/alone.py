"""One client's steps by ordinary autograd, which suits any model."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedsketch.clipping import checks
from fedsketch.clipping.batches import Batch, LossFn, losses_of, size_of, take
from fedsketch.clipping.cohort.schedule import Schedule
from fedsketch.clipping.model import trainable
from fedsketch.kernels.reference import wide


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, seed: int) -> Iterator[None]:
    """Random draws follow `seed`, and the weights and whatever is assigned to a module are put back."""
    weights = [(p, p.data) for p in model.parameters()]
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    device = weights[0][0].device
    with checks.same_draws(device), torch.enable_grad():
        torch.default_generator.manual_seed(seed % 2**64)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed % 2**64)
        try:
            with checks.refusing_changes(model):
                yield
        finally:
            for p, data in weights:
                p.data = data
            for now, before in attributes:
                now.clear()
                now.update(before)


def train_alone(
    model: nn.Module, loss_fn: LossFn, schedule: Schedule, seed: int, data: Batch, lr: float
) -> dict[str, Tensor]:
    """The sum of the steps' gradients."""
    parameters = trainable(model)
    starts = {name: p.data for name, p in parameters.items()}
    totals = {name: torch.zeros_like(wide(start)) for name, start in starts.items()}
    with leaving_no_trace(model, seed):
        for p in parameters.values():
            p.data = p.data.clone()
        for step, minibatch in enumerate(schedule.minibatches(seed, size_of(data))):
            for name, p in parameters.items() if step else ():
                torch.sub(starts[name], totals[name], alpha=lr, out=p.data)
            for examples in minibatch.split(schedule.microbatch):
                loss = losses_of(model, loss_fn, take(data, examples)).sum() / len(minibatch)
                if loss.requires_grad:
                    found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
                    for total, gradient in zip(totals.values(), found, strict=True):
                        if gradient is not None:
                            total.add_(gradient)
    return totals
