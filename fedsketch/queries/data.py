"""A process's access to its clients' examples."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from fedsketch.clipping.batches import Batch, form_of, mapped, size_of, take
from fedsketch.privacy.draws import secret_draws
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.redaction import redact_errors
from fedsketch.problem.datasets import refusing_mixed_types
from fedsketch.problem.task import Task


class ClientData:
    """Sampled clients are not kept, so that memory does not grow with the population."""

    def __init__(self, task: Task, plan: Plan, device: torch.device, strict: bool = False) -> None:
        self._task, self.plan, self.device = task, plan, device
        self._reading = refusing_mixed_types if strict and plan.protected.within_client else contextlib.nullcontext
        self._kept: dict[int, Batch] = {}
        self._epoch = 0

    @contextlib.contextmanager
    def in_private(self, who: str, *purpose: object) -> Iterator[None]:
        """For all code that meets examples: its errors stay in this process, and its random draws are secret."""
        with redact_errors(who), secret_draws(self.plan.source("draws", *purpose), self.device):
            yield

    def of(self, client: int, round: int = 0) -> Batch:
        """All of a client's examples."""
        plan, redrawn = self.plan, self._task.redrawn_data
        epoch = int(round * plan.local_steps * plan.sample_rate) if redrawn else 0
        if epoch != self._epoch:
            self._kept, self._epoch = {}, epoch
        if client in self._kept:
            return self._kept[client]
        with self._reading():
            data = redrawn(client, epoch) if redrawn else self._task.client_data(client)
        data = mapped(data, lambda x: x.to(self.device))
        return data if plan.cohorts.partial else self._kept.setdefault(client, data)

    def sample(self, client: int, round: int, step: int) -> Batch:
        """A Poisson sample of them, from secret randomness."""
        data = self.of(client, round)
        chosen = self.plan.source("sample", client, step).poisson_sample(size_of(data), self.plan.sample_rate)
        return take(data, chosen.to(self.device))

    def forms(self, clients: Sequence[int]) -> list[Batch]:
        """Reads these clients, and gives an empty batch for each shape and type that their examples have."""
        with self.in_private("reading a client's data"):
            return list({form_of(data): take(data, []) for data in map(self.of, clients) if size_of(data)}.values())
