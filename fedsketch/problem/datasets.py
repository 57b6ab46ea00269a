"""Reads torch and Hugging Face data sets into batches, one client at a time."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from fedsketch.clipping.batches import Batch, take
from fedsketch.errors import FedsketchError
from fedsketch.privacy.stages import row_ids
from fedsketch.problem.hugging_face import Columns

_TARGETS = ("label", "labels", "target")
_AS_THEY_ARE = Columns()
_ONE_TYPE = ContextVar("one_type", default=False)


@contextlib.contextmanager
def refusing_mixed_types() -> Iterator[None]:
    """For where a model's failure is hidden: one example's type, passed on to the others, could make all add zero."""
    token = _ONE_TYPE.set(True)
    try:
        yield
    finally:
        _ONE_TYPE.reset(token)


def _type_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(value.dtype)
    dtype = np.asarray(value).dtype
    return "float" if dtype.kind == "f" else str(dtype)


def split(batch: Batch) -> tuple[tuple[Tensor, ...], dict[str, Tensor], Tensor]:
    """The model's arguments by position and by name, and the targets."""
    if not isinstance(batch, Mapping):
        return tuple(batch[:-1]), {}, batch[-1]
    inputs = {key: x for key, x in batch.items() if key not in _TARGETS}
    (targets,) = (batch[key] for key in _TARGETS if key in batch)
    return (tuple(inputs.values()), {}, targets) if len(inputs) == 1 else ((), inputs, targets)


def _length(dataset: Any, who: str) -> int:
    if isinstance(dataset, DataLoader):
        raise FedsketchError(f"{who} is a DataLoader: pass its .dataset, since fedsketch draws the batches itself")
    if isinstance(dataset, Tensor | np.ndarray | IterableDataset | Mapping | str) or not isinstance(dataset, Sized):
        raise FedsketchError(
            f"{who} must be a data set with a length, such as TensorDataset(inputs, targets), "
            f"not a {type(dataset).__name__}"
        )
    return len(dataset)


def _stacked(values: Sequence[Any], what: str) -> Tensor:
    first = values[0]
    if not isinstance(first, Tensor | np.ndarray | np.number | np.bool_ | list | tuple | int | float):
        raise FedsketchError(
            f"{what} holds a {type(first).__name__}: remove it, or give the data set a transform that makes tensors"
        )
    try:
        stack = torch.stack(list(values)) if isinstance(first, Tensor) else torch.as_tensor(np.array(values))
    except (RuntimeError, TypeError, ValueError) as error:
        raise FedsketchError(
            f"{what} must hold numbers, in the same shape for each example (pad texts to one public length, as "
            f"padding='max_length' does): {error}"
        ) from None
    if _ONE_TYPE.get() and len(types := set(map(_type_of, values))) > 1:
        raise FedsketchError(f"{what} mixes the types {' and '.join(sorted(types))}: give every example the same one")
    return stack.float() if stack.is_floating_point() and not isinstance(first, Tensor) else stack.detach()


def _whole_tensors(dataset: Any) -> tuple[Tensor, ...] | None:
    """A short cut past the loop over examples."""
    if type(dataset) is Subset and (tensors := _whole_tensors(dataset.dataset)):
        return take(tensors, torch.as_tensor(dataset.indices, dtype=torch.int64))
    return dataset.tensors if type(dataset) is TensorDataset and len(dataset.tensors) > 1 else None


def read(dataset: Any, who: str, columns: Columns = _AS_THEY_ARE) -> Batch | None:
    """All the examples, or None if there are none."""
    size = _length(dataset, who)
    if size == 0:
        return None
    if tensors := _whole_tensors(dataset):
        return tensors
    items = [dataset[i] for i in range(size)]
    first = items[0]
    if isinstance(first, Mapping):
        if not all(isinstance(item, Mapping) and list(item) == list(first) for item in items):
            raise FedsketchError(f"the examples of {who} differ in their columns, or their order: give all the same")
        used = columns.used(list(first), _TARGETS)
        batch = {key: _stacked([item[key] for item in items], f"column {key!r} of {who}") for key in used}
        batch = columns.completed(batch, _TARGETS)
        if len(batch) < 2 or sum(key in batch for key in _TARGETS) != 1:
            raise FedsketchError(f"{who} needs inputs and one of the columns {_TARGETS}, but has {tuple(first)}")
        return batch
    if not all(isinstance(item, tuple | list) and len(item) == len(first) > 1 for item in items):
        raise FedsketchError(f"each example of {who} must be (input, target), or a dict with a 'label'")
    return tuple(_stacked(values, f"field {i} of {who}") for i, values in enumerate(zip(*items, strict=True)))


class _Seeded:
    """Reads each item from the same state of the global generators. The caller puts their states back."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        return self._dataset[index]


class ClientDatasets:
    """Keeps no examples. A sequence or a mapping that makes its data sets on demand stays lazy."""

    def __init__(
        self, datasets: Sequence[Any] | Mapping[str, Any], sample: Batch | None, columns: Columns = _AS_THEY_ARE
    ) -> None:
        if isinstance(datasets, Dataset | DataLoader) or not isinstance(datasets, Sized):
            raise FedsketchError(
                f"client_datasets must be a list or a dict with a data set for each client, "
                f"not a {type(datasets).__name__}"
            )
        self._datasets: Any = datasets
        self._columns = columns
        # Sorted, so that processes that list the clients in different orders still number them alike.
        self.keys: Sequence[Any] = sorted(datasets, key=str) if isinstance(datasets, Mapping) else range(len(datasets))
        self._nothing = None if sample is None else take(sample, [])

    def __len__(self) -> int:
        return len(self.keys)

    def name(self, client: int) -> str:
        """A position says nothing of whose examples these are, so unnamed clients share a name."""
        return "unnamed" if isinstance(self.keys, range) else str(self.keys[client])

    def count(self) -> int:
        return sum(map(self.size, range(len(self))))

    def size(self, client: int) -> int:
        return _length(self._datasets[self.keys[client]], f"client {self.keys[client]}")

    def row_ids(self, client: int) -> Tensor:
        """A hash of each example as it is under fixed seeds, so that random augmentation does not change its id."""
        dataset = self._datasets[self.keys[client]]
        if tensors := _whole_tensors(dataset):
            return row_ids(tensors)
        batch = read(_Seeded(dataset), f"client {self.keys[client]}", self._columns)
        return torch.zeros(0, dtype=torch.int64) if batch is None else row_ids(batch)

    def data(self, client: int) -> Batch:
        batch = self._read(self.keys[client])
        if batch is not None:
            if self._nothing is None:
                self._nothing = take(batch, [])
            return batch
        if self._nothing is None:  # an empty batch has the others' shapes, if any has examples
            other = next(filter(None, map(self._read, self.keys)), None)
            self._nothing = (torch.empty(0), torch.empty(0)) if other is None else take(other, [])
        return self._nothing

    def _read(self, key: Any) -> Batch | None:
        return read(self._datasets[key], f"client {key}", self._columns)
