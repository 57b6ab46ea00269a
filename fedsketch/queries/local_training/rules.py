"""Stand-ins for the functions that `vmap` runs slowly, wrongly or not at all.

A rule is called under `vmap`, with `anchor`, a tensor that differs between clients, before the function's arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.parts import Unbatchable


class AcrossClients(torch.autograd.Function):
    """Steps out of `vmap`, to call a function on tensors that have their axis of clients."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: tuple, function: Callable[..., Tensor], anchor: Tensor, *tensors: Tensor) -> tuple:
        if axes[1] is None:
            raise Unbatchable("the model has a vmap of its own")
        pairs = zip(tensors, axes[2:], strict=True)
        return function(
            *(x.expand(info.batch_size, *x.shape) if at is None else x.movedim(at, 0) for x, at in pairs)
        ), 0


def _side_by_side(images: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Calls `function` on images that hold every client's channels, last in memory. Layers in a row then copy none."""
    joined = images.permute(1, 3, 4, 0, 2).flatten(3).contiguous().movedim(-1, 1)
    return function(joined).unflatten(1, (len(images), -1)).transpose(0, 1)


def _conv2d(anchor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 7 or args[0].dim() != 4:  # not as nn.Conv2d calls it
        return F.conv2d(*args, **kwargs)
    stride, padding, dilation, groups = args[3:]

    def convolve(images: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        options = bias[0].flatten() if bias else None, stride, padding, dilation, len(images) * groups
        return _side_by_side(images, lambda joined: F.conv2d(joined, weight.flatten(0, 1), *options))

    return AcrossClients.apply(convolve, anchor, *(x for x in args[:3] if x is not None))


def _max_pool2d(anchor: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def pool(images: Tensor) -> Tensor:
        return F.max_pool2d(images, *args, **kwargs)

    if input.dim() != 4:
        return pool(input)
    return AcrossClients.apply(lambda images: _side_by_side(images, pool), anchor, input)


def _contiguous(anchor: Tensor, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """`vmap` refuses channels last, which the rules above see to anyway."""
    return x if memory_format == torch.channels_last else x.contiguous(memory_format=memory_format)


def _group_norm(anchor: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.group_norm(input.contiguous(), *args, **kwargs)


def _embedding(anchor: Tensor, ids: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """`vmap`'s own rule joins the clients' tables: an id out of range reads the next one, and only the first pads."""
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        raise Unbatchable("an embedding has max_norm or scale_grad_by_freq")
    rows = weight.index_select(0, ids.flatten().long()).view(*ids.shape, -1)
    if padding_idx is None:
        return rows
    return torch.where((ids == padding_idx % len(weight))[..., None], rows.detach(), rows)


def _bare_embedding(*args: Any, **kwargs: Any) -> Tensor:
    raise Unbatchable("torch.embedding would not keep the clients apart")


RULES: dict[Callable, Callable[..., Tensor]] = {
    F.conv2d: _conv2d,
    F.max_pool2d: _max_pool2d,
    Tensor.contiguous: _contiguous,
    F.group_norm: _group_norm,
    F.embedding: _embedding,
    torch.embedding: _bare_embedding,
}
