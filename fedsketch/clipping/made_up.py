"""Made-up examples and weights. A check that runs on these can tell nothing of the real ones, nor be steered."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn, mapped
from fedsketch.clipping.isolation import isolated


def examples_like(batch: Batch, count: int, random: torch.Generator) -> Batch:
    """Only the batch's form is read. Values lie from 0 to 1, which suits inputs, labels, tokens and masks alike."""

    def draw(x: Tensor) -> Tensor:
        values = torch.rand(count, *x.shape[1:], generator=random, device="cpu")
        return (values if x.is_floating_point() or x.is_complex() else values < 0.5).to(x.device, x.dtype)

    return mapped(batch, draw)


@contextlib.contextmanager
def weights(model: nn.Module, loss_fn: LossFn, like: Batch, random: torch.Generator) -> Iterator[None]:
    """Inside, every floating-point parameter and buffer is random, frozen ones too, and lies where it lay.

    Real values could hide a fault from a check: a layer that starts at zero does, and so can a server on purpose.
    Vectors are positive, since some are variances. The model first runs on its real values, in case it caches any.
    """
    with contextlib.suppress(Exception), isolated(model, 0):
        loss_fn(model, examples_like(like, 1, random))
    tensors = [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point() and x.numel()]
    real = [x.detach().clone() for x in tensors]
    try:
        for x in tensors:
            values = torch.rand(x.shape, generator=random, device="cpu")
            x.data.copy_(values.add_(0.5) / 2 if x.dim() < 2 else values.sub_(0.5) * (12 / x[0].numel()) ** 0.5)
        yield
    finally:
        for x, values in zip(tensors, real, strict=True):
            x.data.copy_(values)
