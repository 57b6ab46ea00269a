"""Loads and collates each example alone, so that no other example has a say in what the model gets for it.

A `collate_fn` may pad to the longest row, sort, normalise or mix. One more example would then change the gradients of
all the others, and move the sum by far more than the bound.
"""

import contextlib
import copy
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from fedsketch.clipping.batches import Batch, size_of, tensors_of
from fedsketch.distributed.ragged import Ragged, fields_of, rebuilt
from fedsketch.errors import FedsketchError
from fedsketch.privacy.draws import each_with_secret_draws, secret_draws
from fedsketch.privacy.randomness import Source

_TRIED = 16  # examples in the trial for mixing


class Collated(NamedTuple):
    batch: Batch  # what the user's loop gets
    ragged: Ragged | None = None  # what the model gets in its place, if the examples' shapes differ
    mixes: bool = False  # whether collating them together would have changed their values


class Collator(Dataset):
    """A data set of batches: it maps a list of indices to those examples of `dataset`, collated."""

    def __init__(self, dataset: Dataset, collate_fn: Callable[[Any], Batch], device: torch.device | None) -> None:
        self.dataset, self._collate_fn, self._device = dataset, collate_fn, device
        self._tried = False

    def __getitem__(self, indices: list[int]) -> Collated:
        if not indices:  # an empty batch borrows its shapes
            one = self[[0]].batch
            return Collated(rebuilt(one, [x[:0] for x in tensors_of(one)]))
        if self._collate_fn is default_collate and not _loads_in_batches(self.dataset):
            if type(self.dataset) is TensorDataset:
                return Collated([x[torch.tensor(indices)] for x in self.dataset.tensors])
            # It only stacks, unless the rows differ: then the first one picks the fields, and types are promoted.
            rows = each_with_secret_draws(self.dataset.__getitem__, indices, self._device)
            if _alike(rows):
                return Collated(default_collate(rows))
        return self._one_by_one(indices)

    def _one_by_one(self, indices: list[int]) -> Collated:
        loaded, examples = zip(*each_with_secret_draws(self._alone, indices, self._device), strict=True)
        mixes, fields = self._mixes(indices[:_TRIED]), [fields_of(example) for example in examples]
        _refuse_other_fields(fields)
        columns = [[own[name] for own in fields] for name in fields[0]]
        if all(len({(x.shape, x.dtype) for x in column}) == 1 for column in columns):
            return Collated(rebuilt(examples[0], [torch.cat(column) for column in columns]), None, mixes)
        # The user's loop gets its own padding, which never reaches the model.
        with secret_draws(Source(), self._device):
            rows = self._load(indices) if _loads_in_batches(self.dataset) else [row for (row,) in loaded]
            batch = self._collate(rows)
        if size_of(batch) != len(indices) or fields_of(batch).keys() != fields[0].keys():
            raise FedsketchError("collate_fn must give one row for each example, and the same fields for any batch")
        return Collated(batch, Ragged(fields), mixes)

    def _load(self, indices: list[int]) -> Any:
        if _loads_in_batches(self.dataset):
            return self.dataset.__getitems__(indices)  # type: ignore[attr-defined]
        return [self.dataset[index] for index in indices]

    def _collate(self, rows: Any) -> Batch:
        """Padding in place must reach neither the data set nor a later call."""
        return self._collate_fn(_copied(rows))

    def _alone(self, index: int) -> tuple[Any, Batch]:
        """The example as it was loaded, and as a batch of one."""
        rows = self._load([index])
        example = self._collate(rows)
        if size_of(example) != 1:
            raise FedsketchError(
                "collate_fn must give one row for each example, also for one example alone: keep the batch's axis first"
            )
        # A copy, since collate_fn may fill the same buffer at each call.
        return rows, rebuilt(example, [x.clone() for x in tensors_of(example)])

    def _mixes(self, indices: list[int]) -> bool:
        """Whether the first example has other values among its own copies than among the rest. It is tried once.

        This only earns a warning, that training differs from what the user wrote. Privacy does not rest on it.
        """
        if self._tried or len(indices) < 2:
            return False
        self._tried, batches = True, []
        with contextlib.suppress(Exception):  # some data sets take no index twice
            for some in (indices, indices[:1] * len(indices)):
                with secret_draws(Source("the same draws for both"), self._device):
                    batches.append([x.clone() for x in tensors_of(self._collate(self._load(some)))])
            return any(
                x.shape == y.shape and not any(torch.allclose(row, y[0], 1e-3, 1e-5, equal_nan=True) for row in x)
                for x, y in zip(*batches, strict=True)
            )
        return False


def _loads_in_batches(dataset: Dataset) -> bool:
    """Whether the user's code in `__getitems__` would see several examples at once."""
    if type(dataset) is Subset:
        return _loads_in_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


def _alike(values: Sequence[Any]) -> bool:
    """Whether they all have the same fields, of the same types."""
    first = values[0]
    if len(set(map(type, values))) > 1:
        return False
    if isinstance(first, Tensor | np.ndarray):
        return len({x.dtype for x in values}) == 1
    if isinstance(first, Mapping):
        return len(set(map(len, values))) == 1 and all(_alike([x.get(key) for x in values]) for key in first)
    if isinstance(first, tuple | list):
        return len(set(map(len, values))) == 1 and all(map(_alike, zip(*values, strict=True)))
    return True


def _refuse_other_fields(fields: Sequence[Mapping[Hashable, Tensor]]) -> None:
    """An empty tensor may have any type, since torch gives an empty list the type float."""
    for name in {name for own in fields for name in own}:
        if any(name not in own for own in fields) or len({own[name].dtype for own in fields if own[name].numel()}) > 1:
            raise FedsketchError(
                f"field {name!r} is missing from some examples or differs in type, so that one example would decide "
                "it for the others: give it to every example with one dtype, in the data set or in collate_fn"
            )


def _copied(value: Any) -> Any:
    """Unlike `deepcopy`, it does not copy all the storage behind a view, nor all that an object refers to."""
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) in (list, tuple):
        return type(value)(value if value and set(map(type, value)) <= {int, float} else map(_copied, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_copied, value))
    with contextlib.suppress(TypeError):  # such as an open file
        value = copy.copy(value)
        if isinstance(value, MutableMapping):
            value.update({key: _copied(x) for key, x in value.items()})
    return value
