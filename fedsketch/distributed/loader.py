"""Poisson batches of one rank's share of a data set, each good for one step."""

import itertools
from collections.abc import Callable, Iterator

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
)

from fedsketch.clipping.batches import Batch, size_of, take
from fedsketch.distributed.ranks import Ranks
from fedsketch.errors import FedsketchError
from fedsketch.privacy.draws import secret_draws
from fedsketch.privacy.randomness import Source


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


def _secretly(loader: DataLoader) -> Iterator[Batch]:
    """Random transforms get secret seeds, here and in the workers, which are seeded as they start."""
    with secret_draws(Source()):
        batches = iter(loader)
    while True:
        with secret_draws(Source()):
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


class PoissonLoader:
    """Rank r holds examples r, r + ranks, and so on. Each joins each batch independently, from secret randomness.

    An empty batch is served like any other: leaving it out would show that it was empty.
    """

    def __init__(self, loader: DataLoader, ranks: Ranks, steps_left: Callable[[], int]) -> None:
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
        self._loader, self._steps_left = loader, steps_left
        self._share = torch.arange(self.examples)[ranks.rank :: ranks.size]
        self.waiting: int | None = None  # the size of the batch that was served and is not yet used

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        """An epoch, or what is left of the plan."""
        steps, given = min(len(self), self._steps_left()), self._loader
        draws = (self._share[Source().poisson_sample(len(self._share), self.rate)].tolist() for _ in range(steps))
        served, fetched = itertools.tee(draws)
        batches = DataLoader(
            given.dataset,
            batch_sampler=(indices or [0] for indices in fetched),  # an empty batch borrows its shapes
            collate_fn=given.collate_fn,
            num_workers=given.num_workers,
            pin_memory=given.pin_memory,
            timeout=given.timeout,
            worker_init_fn=given.worker_init_fn,
            multiprocessing_context=given.multiprocessing_context,
            prefetch_factor=given.prefetch_factor,
        )
        for indices, batch in zip(served, _secretly(batches), strict=True):
            if size_of(batch) != max(len(indices), 1):
                raise FedsketchError("collate_fn must give one row for each example")
            self.waiting = len(indices)
            yield batch if indices else take(batch, slice(0))
            if self.waiting is not None:
                raise FedsketchError(
                    "a batch was passed over, and choosing among batches cannot be accounted: "
                    "call private.backward(batch) and optimizer.step() on each, even an empty one"
                )
