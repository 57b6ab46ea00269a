"""Poisson batches of one rank's share of a data set, each good for one step."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    get_worker_info,
)

from fedsketch.clipping.batches import Batch, mapped, size_of
from fedsketch.distributed.collation import Collated, Collator
from fedsketch.distributed.ragged import Ragged
from fedsketch.distributed.ranks import Ranks
from fedsketch.errors import FedsketchError
from fedsketch.privacy.draws import secret_draws
from fedsketch.privacy.randomness import Source

_MIXES = (
    "collate_fn or __getitems__ changes an example by the others in its batch, which privacy forbids. Each example "
    "is collated alone, so mixup does nothing and a batch's statistics are one example's: normalise by constants"
)


def fingerprint(dataset: Dataset) -> object:
    """What can be told of a data set's order without running it, which may be random."""
    if isinstance(dataset, Subset):
        return torch.as_tensor(dataset.indices).tolist(), fingerprint(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [fingerprint(part) for part in dataset.datasets]
    if isinstance(dataset, TensorDataset):
        rows = (x[:: len(x) // 32 + 1].flatten() for x in dataset.tensors)
        return [values[:: len(values) // 10_000 + 1].tolist() for values in rows]
    return None


def _unchanged(collated: Any) -> Collated:
    return collated


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """The user's code finds its own data set in `get_worker_info()`, and any seed that it draws is secret."""
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, Collator)
    object.__setattr__(
        info, "dataset", info.dataset.dataset
    )  # the record is frozen; torch fetches by its own reference
    if worker_init_fn is not None:
        with secret_draws(Source()):
            worker_init_fn(worker)


class PoissonLoader:
    """Rank r holds examples r, r + ranks, and so on. Each joins each batch independently, from secret randomness.

    An empty batch is served like any other: leaving it out would show that it was empty.
    """

    def __init__(
        self, loader: DataLoader, ranks: Ranks, steps_left: Callable[[], int], device: Callable[[], torch.device]
    ) -> None:
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise FedsketchError("Poisson sampling needs a DataLoader over a data set that can be indexed")
        self.examples = len(loader.dataset)  # type: ignore[arg-type]
        if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
            raise FedsketchError("the DataLoader needs a batch_size, which becomes the expected size over all ranks")
        sampler = loader.sampler
        if type(sampler) not in (SequentialSampler, RandomSampler) or len(sampler) != self.examples:  # type: ignore[arg-type]
            raise FedsketchError(
                f"Poisson sampling would ignore this {type(sampler).__name__}: pass no sampler. "
                "The examples are shared out among the ranks for you, and a Subset picks some of them"
            )
        if loader.batch_size > self.examples:
            raise FedsketchError(f"batch_size is {loader.batch_size}, but there are only {self.examples} examples")
        self.batch_size, self.rate = loader.batch_size, loader.batch_size / self.examples
        self._loader, self._steps_left, self._device = loader, steps_left, device
        self._share = torch.arange(self.examples)[ranks.rank :: ranks.size]
        self._waiting: int | None = None  # the size of the batch that was served and is not yet used
        self._ragged: Ragged | None = None  # its examples, if their shapes differ
        self._served: Batch = None  # and then a copy of it, since the user may write to it
        self._warned = False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        """An epoch, or what is left of the plan."""
        steps, given = min(len(self), self._steps_left()), self._loader
        draws = (self._share[Source().poisson_sample(len(self._share), self.rate)].tolist() for _ in range(steps))
        # Workers do not use the model's GPU, and may not touch it after a fork.
        collator = Collator(given.dataset, given.collate_fn, None if given.num_workers else self._device())
        loader = DataLoader(
            collator,
            batch_size=None,
            sampler=draws,
            collate_fn=_unchanged,
            num_workers=given.num_workers,
            pin_memory=given.pin_memory,
            timeout=given.timeout,
            worker_init_fn=functools.partial(_start_worker, given.worker_init_fn),
            multiprocessing_context=given.multiprocessing_context,
            prefetch_factor=given.prefetch_factor,
        )
        with secret_draws(Source()):  # for the seed in each worker's `get_worker_info()`
            batches = iter(loader)
        for _, (batch, ragged, mixes) in zip(range(steps), batches, strict=True):
            if mixes and not self._warned:
                self._warned = True
                warnings.warn(_MIXES, stacklevel=2)
            self._waiting, self._ragged = size_of(batch), ragged
            self._served = None if ragged is None else mapped(batch, torch.clone)
            yield batch
            if self._waiting is not None:
                raise FedsketchError(
                    "a batch was passed over, and choosing among batches cannot be accounted: "
                    "call private.backward(batch) and optimizer.step() on each, even an empty one"
                )

    def groups(self, batch: Batch, device: torch.device) -> list[Batch]:
        """The batch that was served last, on `device`, as batches of examples whose own shapes agree."""
        if size_of(batch) != self._waiting:
            raise FedsketchError("backward takes the batch that private.data_loader served last, whole and once")
        if self._ragged is None:
            return [mapped(batch, lambda x: x.to(device))]
        return self._ragged.groups(batch, self._served, device)

    def mark_used(self) -> None:
        self._waiting = self._ragged = self._served = None
