"""One client's steps by ordinary autograd, which suits any model."""

import torch
from torch import Tensor

from fedsketch.clipping.batches import losses_of, size_of, take
from fedsketch.clipping.isolation import isolated
from fedsketch.clipping.model import trainable
from fedsketch.kernels.reference import wide
from fedsketch.queries.local_training.job import Client, Job


def train_alone(job: Job, client: Client, lr: float) -> dict[str, Tensor]:
    """The sum of the steps' gradients."""
    (seed, data), parameters = client, trainable(job.model)
    starts = {name: p.data for name, p in parameters.items()}
    totals = {name: torch.zeros_like(wide(start)) for name, start in starts.items()}
    with isolated(job.model, seed):
        for step, minibatch in enumerate(job.minibatches(seed, size_of(data))):
            for name, p in parameters.items() if step else ():
                torch.sub(starts[name], totals[name], alpha=lr, out=p.data)
            for examples in minibatch.split(job.microbatch):
                loss = losses_of(job.model, job.loss_fn, take(data, examples)).sum() / len(minibatch)
                if loss.requires_grad:
                    found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
                    for total, gradient in zip(totals.values(), found, strict=True):
                        if gradient is not None:
                            total.add_(gradient)
    return totals
