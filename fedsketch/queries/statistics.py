"""The query of a stage outside training: a statistic over all the units on one side of the hold-out."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fedsketch.clipping.batches import size_of
from fedsketch.privacy.mechanisms.base import Bounded
from fedsketch.problem.statistic import Statistic
from fedsketch.queries.data import ClientData


def bounded_sums(
    statistic: Statistic, model: nn.Module, data: ClientData, clients: Sequence[int], held_out: bool
) -> Iterator[Bounded]:
    for client in clients:
        with data.in_private(f"client {client}", client, statistic.name), torch.no_grad():
            batch, units = data.held_out(client) if held_out else data.of(client)
            total = torch.zeros(statistic.cells(model), dtype=torch.float64)
            if size_of(batch):
                units = torch.arange(size_of(batch), device=data.device) if units is None else units
                total = statistic.bounded_sum(model, batch, units)
        yield Bounded(total.to(data.device))
