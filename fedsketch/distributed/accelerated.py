"""Finds the plain objects inside those that Accelerate has prepared. It never imports Accelerate."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DataLoader, RandomSampler


def _is(value: Any, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("accelerate.") for kind in type(value).__mro__)


def plain_module(module: nn.Module) -> nn.Module:
    """The wrapper sums gradients only after a pass of its own, and it is given none."""
    is_wrapper = isinstance(module, DistributedDataParallel) and getattr(module, "_is_accelerate_prepared", False)
    return module.get_submodule("module") if is_wrapper else module


def plain_optimizer(optimizer: Any) -> Optimizer:
    while _is(optimizer, "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def plain_loader(loader: Any) -> DataLoader:
    """Over the whole data set, with the batch size of all the processes together.

    One with a sampler of the user's is returned as it is, to be refused.
    """
    if not _is(loader, "DataLoaderAdapter"):
        return loader
    batches = (
        loader.batch_sampler.batch_sampler if _is(loader.batch_sampler, "BatchSamplerShard") else loader.batch_sampler
    )
    if type(batches) is not BatchSampler:
        return loader
    sampler: Any = batches.sampler
    if _is(sampler, "SeedableRandomSampler"):
        sampler = RandomSampler(loader.dataset, sampler.replacement, sampler.num_samples)
    names = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(loader, name) for name in (*names, "prefetch_factor")}
    return DataLoader(loader.dataset, loader.total_batch_size, sampler=sampler, drop_last=batches.drop_last, **options)
