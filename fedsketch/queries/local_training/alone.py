"""One client's steps by ordinary autograd, which suits any model."""

import torch
from torch import Tensor

from fedsketch.clipping.batches import losses_of, size_of, take
from fedsketch.clipping.isolation import isolated
from fedsketch.clipping.model import trainable
from fedsketch.kernels.reference import wide
from fedsketch.queries.local_training.local_steps import Client, LocalSteps


def train_alone(local_steps: LocalSteps, client: Client, lr: float) -> dict[str, Tensor]:
    """The sum of the steps' gradients."""
    (seed, data), parameters = client, trainable(local_steps.model)
    starts = {name: p.data for name, p in parameters.items()}
    totals = {name: torch.zeros_like(wide(start)) for name, start in starts.items()}
    with isolated(local_steps.model, seed):
        for step, minibatch in enumerate(local_steps.minibatches(seed, size_of(data))):
            for name, p in parameters.items() if step else ():
                torch.sub(starts[name], totals[name], alpha=lr, out=p.data)
                if local_steps.proximal:
                    totals[name].mul_(local_steps.decay(lr))
            for examples in minibatch.split(local_steps.microbatch):
                loss = losses_of(local_steps.model, local_steps.loss_fn, take(data, examples)).sum() / len(minibatch)
                if loss.requires_grad:
                    found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
                    for total, gradient in zip(totals.values(), found, strict=True):
                        if gradient is not None:
                            total.add_(gradient)
    return totals
