"""A model's outputs on a batch: a tensor with a row for each example, or a tuple or dict of such outputs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.errors import FedsketchError
from fedsketch.problem.datasets import split
from fedsketch.problem.hugging_face import arguments_of, decoder_inputs

OutputFn = Callable[[Any, Tensor], Any]  # of (outputs, targets)


def inputs_for(model: nn.Module, batch: Batch) -> tuple[tuple[Tensor, ...], dict[str, Tensor], Tensor]:
    """As `split`, but one of Hugging Face's models gets even a single column by its name."""
    args, kwargs, targets = split(batch)
    if args and isinstance(batch, Mapping) and (names := arguments_of(model) & batch.keys() - {"labels"}):
        return (), {name: batch[name] for name in names}, targets
    return args, kwargs, targets


def predict(model: nn.Module, batch: Batch) -> tuple[Any, Tensor]:
    """The outputs and the targets. A Hugging Face model's output stands for its logits."""
    args, kwargs, targets = inputs_for(model, batch)
    outputs = model(*args, **kwargs, **(decoder_inputs(model, kwargs, targets) if len(args) < 3 else {}))
    is_hugging_face = dataclasses.is_dataclass(outputs) and isinstance(outputs, Mapping) and "logits" in outputs
    return outputs["logits"] if is_hugging_face else outputs, targets


def as_rows(x: Tensor) -> Tensor:
    """A matrix with a row for each example."""
    return x.flatten(1) if x.dim() > 1 else x.unsqueeze(1)


def _not_outputs(outputs: Any) -> FedsketchError:
    return FedsketchError(f"the model must give tensors, or a tuple or dict of them, not a {type(outputs).__name__}")


def apart(outputs: Any, size: int) -> Sequence[Any]:
    """The outputs as batches of one."""
    if isinstance(outputs, Tensor) and outputs.shape[:1] == (size,):
        return outputs.split(1)
    if isinstance(outputs, Tensor):
        if size == 1:  # the model squeezed it
            return [outputs.unsqueeze(0)]
        raise FedsketchError(f"the model must give a row for each of {size} examples, not {tuple(outputs.shape)}")
    if isinstance(outputs, tuple | list):
        make = getattr(type(outputs), "_make", type(outputs))
        return [make(parts) for parts in zip(*(apart(x, size) for x in outputs), strict=True)]
    if isinstance(outputs, Mapping):
        make = type(outputs) if dataclasses.is_dataclass(outputs) else dict
        columns = {key: apart(x, size) for key, x in outputs.items()}
        return [make(**{key: parts[i] for key, parts in columns.items()}) for i in range(size)]
    raise _not_outputs(outputs)


def joined(batches: Sequence[Any]) -> Any:
    """A copy of the outputs of several batches, as those of one."""
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.cat(list(batches))
    if isinstance(first, tuple | list):
        make = getattr(type(first), "_make", type(first))
        return make(map(joined, zip(*batches, strict=True)))
    if isinstance(first, Mapping):
        make = type(first) if dataclasses.is_dataclass(first) else dict
        return make(**{key: joined([batch[key] for batch in batches]) for key in first})
    raise _not_outputs(first)


def bytes_in(outputs: Any) -> int:
    if isinstance(outputs, tuple | list | Mapping):
        return sum(map(bytes_in, outputs.values() if isinstance(outputs, Mapping) else outputs))
    return outputs.nbytes if isinstance(outputs, Tensor) else 0
