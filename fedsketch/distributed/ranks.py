"""The processes of torch's default group, or this one alone. They trust each other."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from fedsketch.errors import FedsketchError


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7], "little")


class Ranks:
    def __init__(self) -> None:
        grouped = dist.is_available() and dist.is_initialized()
        if not grouped and os.environ.get("WORLD_SIZE", "1") != "1":
            raise FedsketchError(
                "this process is one of several, and each would train and release a model of its own: "
                "call torch.distributed.init_process_group first"
            )
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)

    def agree(self, settings: Mapping[str, object], seed: int, device: torch.device) -> int:
        """Returns rank 0's seed. Every rank raises if any has other settings, since one noise must cover them all."""
        if self.size == 1:
            return seed
        own = torch.tensor([seed, *(digest(repr(value).encode()) for value in settings.values())], device=device)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyone, own)
        seeds, *columns = torch.stack(everyone).T.tolist()
        if differing := [name for name, column in zip(settings, columns, strict=True) if len(set(column)) > 1]:
            raise FedsketchError(f"the ranks must agree, but they differ in {', '.join(differing)}")
        return seeds[0]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, 0)
                tensor.detach().copy_(dense)

    def sum(self, table: Tensor) -> None:
        """Rank 0's table becomes the sum of them all. What the others then hold is undefined."""
        if self.size > 1:
            dist.reduce(table, 0)


def noisy_sum(ranks: Ranks, table: Tensor, add_noise: Callable[[Tensor], Tensor]) -> Tensor:
    """The sum of the ranks' tables plus rank 0's noise, with the same bits on every rank. It overwrites `table`.

    The noise comes last. A table that was added to noise already rounded would show in the low bits of the sum.
    """
    ranks.sum(table)
    if ranks.rank == 0:
        table = add_noise(table)
    ranks.copy_from_first([table])
    return table


def set_grad(parameter: Tensor, gradient: Tensor) -> None:
    """Fused optimizers need a gradient with its parameter's type and strides."""
    if (gradient.dtype, gradient.device, gradient.stride()) != (parameter.dtype, parameter.device, parameter.stride()):
        gradient = torch.empty_like(parameter).copy_(gradient)
    parameter.grad = gradient
