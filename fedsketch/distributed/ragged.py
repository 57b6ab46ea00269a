"""A batch whose examples differ in shape. The user's loop gets it padded, and the model gets each example as it is."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence

import torch
from torch import Tensor

from fedsketch.clipping.batches import Batch, size_of, take, tensors_of, with_tensors
from fedsketch.clipping.clipper import Clipped
from fedsketch.errors import FedsketchError


def fields_of(batch: Batch) -> dict[Hashable, Tensor]:
    """The batch's tensors, by key or by position."""
    return dict(batch if isinstance(batch, Mapping) else enumerate(batch))


def rebuilt(batch: Batch, tensors: Sequence[Tensor]) -> Batch:
    """A batch that holds `tensors`. Any mapping that can be written to keeps its type."""
    if not isinstance(batch, MutableMapping):
        return with_tensors(batch, tensors)
    batch = copy.copy(batch)
    batch.update(zip(list(batch), tensors, strict=True))
    return batch


class Ragged:
    """The fields of batches of one example each, gathered into groups that agree in every shape.

    Each field's values are kept in one flat tensor, which moves at once from a worker and to a device.
    """

    def __init__(self, examples: Sequence[Mapping[Hashable, Tensor]]) -> None:
        names = list(examples[0])
        groups: defaultdict[tuple, list[Mapping[Hashable, Tensor]]] = defaultdict(list)
        for fields in examples:
            groups[tuple((fields[name].shape[1:], fields[name].dtype) for name in names)].append(fields)
        self._values: dict[Hashable, Tensor] = {}
        self._forms: dict[Hashable, list[tuple[torch.Size, torch.dtype]]] = {}  # a shape and a type for each group
        for name in names:
            stacks = [torch.cat([fields[name] for fields in members]) for members in groups.values()]
            self._values[name] = torch.cat([x.flatten() for x in stacks if x.numel()] or [stacks[0].flatten()])
            self._forms[name] = [(x.shape, x.dtype) for x in stacks]

    def groups(self, given: Batch, served: Batch, device: torch.device) -> list[Batch]:
        """The groups in the form of `given`, which is `served` with its tensors moved, cast, picked or renamed."""
        originals, fields, columns = fields_of(served), fields_of(given), []
        whole = fields.keys() == originals.keys() and all(_same(originals[name], x) for name, x in fields.items())
        for place, tensor in fields.items():
            name = place if whole else self._name_of(place, tensor, originals)
            forms, cast = self._forms[name], tensor.dtype != originals[name].dtype
            runs = self._values[name].to(device).split([shape.numel() for shape, _ in forms])
            columns.append(
                [
                    run.view(shape).to(tensor.dtype if cast else dtype, copy=True)
                    for run, (shape, dtype) in zip(runs, forms, strict=True)
                ]
            )
        return [with_tensors(given, tensors) for tensors in zip(*columns, strict=True)]

    def _name_of(self, place: Hashable, tensor: Tensor, originals: Mapping[Hashable, Tensor]) -> Hashable:
        """The served field that `tensor` is, told by its values."""
        names = [name for name, original in originals.items() if _same(original, tensor)]
        # Fields that are equal once padded may differ for the examples alone.
        if not names or not all(
            [shape for shape, _ in self._forms[name]] == [shape for shape, _ in self._forms[names[0]]]
            and _same(self._values[name], self._values[names[0]].to(tensor.dtype))
            for name in names[1:]
        ):
            raise FedsketchError(
                f"item {place!r} of the batch cannot be traced to one that was served, and what is computed from a "
                "padded batch may depend on its other examples: compute it in collate_fn or in loss_fn"
            )
        return names[0]


def _same(original: Tensor, tensor: Tensor) -> bool:
    """Whether `tensor` is `original`, moved or cast."""
    return original.shape == tensor.shape and torch.allclose(original.to(tensor), tensor, 0, 0, equal_nan=True)


def clip_groups(clip: Callable[[Batch], Clipped], groups: Sequence[Batch]) -> Clipped:
    """A result whose table is the sum of the groups' tables."""
    try:
        total = _clip_group(clip, groups[0])
        for group in groups[1:]:
            total.table += _clip_group(clip, group).table
    except (RuntimeError, IndexError) as error:
        if len(groups) > 1:
            error.add_note("Each example is collated alone: if the model needs a least length, pad to it in collate_fn")
        raise
    return total


def _clip_group(clip: Callable[[Batch], Clipped], group: Batch) -> Clipped:
    """Few models take a text of no tokens unless it is padded. Such an example adds zero where the model fails."""
    try:
        return clip(group)
    except (RuntimeError, IndexError) as error:
        if not any(0 in x.shape[1:] for x in tensors_of(group)):
            raise
        if size_of(group) > 1:
            return clip_groups(clip, [take(group, [row]) for row in range(size_of(group))])
        warnings.warn(f"an example of length 0 adds zero, since the model fails on it: {error}", stacklevel=1)
        return clip(take(group, slice(0)))
