"""A batch is a tuple or a dict of tensors whose first axis runs over the examples."""

import copy
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fedsketch.errors import FedsketchError

Batch = Any
LossFn = Callable[[nn.Module, Batch], Tensor]


def tensors_of(batch: Batch) -> list[Tensor]:
    return list(batch.values() if isinstance(batch, Mapping) else batch)


def size_of(batch: Batch) -> int:
    if not isinstance(batch, tuple | list | Mapping) or not batch:
        raise FedsketchError(f"a batch is a non-empty tuple or dict of tensors, not this {type(batch).__name__}")
    found = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in tensors_of(batch)]
    if any(isinstance(shape, str) or not shape or shape[0] != found[0][0] for shape in found):
        raise FedsketchError(f"a batch holds tensors with one row for each example, but this one holds {found}")
    return int(found[0][0])


def telling_size(batch: Batch) -> int:
    """A few examples, in a number that no other axis has. That leaves no doubt about which axis is the batch."""
    lengths = {length for x in tensors_of(batch) for length in x.shape[1:]}
    return next((n for n in (3, 5, 2) if n not in lengths), 7)


def form_of(batch: Batch) -> Hashable:
    """The names, shapes and types of an example's tensors."""
    names = tuple(batch) if isinstance(batch, Mapping) else None
    return names, *((x.shape[1:], x.dtype) for x in tensors_of(batch))


def mapped(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """A batch of the same type, such as a tokenizer's with its attributes. A mapping of another kind becomes a dict."""
    if isinstance(batch, Mapping):
        if type(batch) is dict or not isinstance(batch, dict | UserDict):
            return {key: change(x) for key, x in batch.items()}
        changed = copy.copy(batch)
        for key, x in batch.items():
            changed[key] = change(x)
        return changed
    return getattr(type(batch), "_make", type(batch))(map(change, batch))


def with_tensors(batch: Batch, tensors: Iterable[Tensor]) -> Batch:
    """A batch of the same form that holds `tensors`."""
    remaining = iter(tensors)
    return mapped(batch, lambda _: next(remaining))


def take(batch: Batch, which: slice | list[int] | Tensor) -> Batch:
    return mapped(batch, lambda x: x[which])


def gather(batch: Batch, rows: Tensor) -> Batch:
    """As `take`, but quicker for many rows."""
    return mapped(batch, lambda x: x.index_select(0, rows.to(x.device)))


def losses_of(model: nn.Module, loss_fn: LossFn, batch: Batch) -> Tensor:
    size, losses = size_of(batch), loss_fn(model, batch)
    if not isinstance(losses, Tensor) or losses.shape not in ((size,), (size, 1), () if size == 1 else None):
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise FedsketchError(
            f"loss_fn must return one loss for each example, not {found}: use reduction='none', or microbatch=1"
        )
    return losses.reshape(size)
