"""The only code that computes on examples: sample, sketch, clip, sum, and add the client's noise.

A table leaves here with the count for the adaptive clip norm, if there is one, as its last cell. The two have one
bound and one noise, so they are one release.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fedsketch import kernels
from fedsketch.clipping import Clipper
from fedsketch.clipping.batches import Batch, mapped, size_of, take
from fedsketch.clipping.cohort import LocalTraining
from fedsketch.errors import FedsketchError
from fedsketch.privacy.draws import secret_draws
from fedsketch.protocol.replica import Replica, learning_rate
from fedsketch.protocol.task import Task
from fedsketch.sketch.factored import FactoredSketch


@contextlib.contextmanager
def discreetly(who: str) -> Iterator[None]:
    """For code that reads examples. An engine may carry an error to the server, and its text may depend on them."""
    try:
        yield
    except Exception as error:
        log = logging.getLogger(__name__)
        log.error("%s failed: %s", who, error, exc_info=not isinstance(error, FedsketchError))
        raise FedsketchError(f"{who} failed, and the cause is in its own log") from None


class Tables:
    """`gain` multiplies every gradient before it is clipped, which is how the clip norm adapts."""

    def __init__(self, replica: Replica, task: Task, held: Sequence[int], apart: bool = False) -> None:
        """With `apart` each client trains alone: unstable local steps can magnify the rounding of a shared pass."""
        self._replica, self._task, self._plan = replica, task, replica.setup.plan
        self.gain = 1.0
        self._data: dict[int, Batch] = {}
        self._epoch, self._warned = 0, False
        self._clippers: dict[float, Clipper] = {}
        settings = replica.settings
        if self._plan.unit == "client":
            steps, size = settings.local_steps or 1, settings.local_batch_size
            self._training = LocalTraining(replica.model, task.loss, steps, size, settings.microbatch, not apart)
        if not self._plan.has_cohorts:  # data that cannot be read is refused before the first round
            for client in held:
                with self._in_private("reading a client's data", client):
                    self._data_of(client)

    def of(self, clients: Sequence[int], members: int) -> Iterator[Tensor]:
        """Each client's table for the replica's round, in a cohort of `members`."""
        if self._plan.unit == "example":
            yield from (self._local_steps(client, members) for client in clients)
            return
        rows = (row for block in self._updates(clients) for row in block)
        for client, row in zip(clients, rows, strict=True):
            yield self._plan.leave_client(row, client, self._replica.round, members)

    def _data_of(self, client: int) -> Batch:
        """Sampled clients are not kept, so that memory does not grow with the population."""
        plan, redrawn = self._plan, self._task.redrawn_data
        epoch = int(self._replica.round * plan.local_steps * plan.sample_rate) if redrawn else 0
        if epoch != self._epoch:
            self._data, self._epoch = {}, epoch
        if client in self._data:
            return self._data[client]
        data = redrawn(client, epoch) if redrawn else self._task.client_data(client)
        data = mapped(data, lambda x: x.to(self._replica.device))
        return data if plan.has_cohorts else self._data.setdefault(client, data)

    @contextlib.contextmanager
    def _in_private(self, who: str, *purpose: object) -> Iterator[None]:
        with discreetly(who), secret_draws(self._plan.source("draws", *purpose), self._replica.device):
            yield

    def _watch(self, norms: Tensor) -> None:
        """In this process's log alone."""
        if not self._warned and not norms.isfinite().all():
            self._warned, unit = True, self._plan.unit
            logging.getLogger(__name__).warning("some %ss add nothing, as their loss or gradient is not finite", unit)

    def _counts(self, norms: Tensor) -> Tensor:
        """Up for a unit that was left whole, and down for one that was clipped. A client with no data sends zero."""
        plan = self._plan
        assert plan.clip_norm is not None
        counted = norms.isfinite() & (norms > 0) if plan.unit == "client" else norms.isfinite()
        return torch.where(norms <= plan.table_bound, 1.0, -1.0).mul_(counted) * plan.count_share * plan.clip_norm

    # The unit is the example

    def _loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._task.loss(model, batch) * self.gain

    @property
    def clipper(self) -> Clipper:
        replica = self._replica
        if replica.compression not in self._clippers:
            loss = self._loss if self._plan.count_share else self._task.loss
            self._clippers[replica.compression] = Clipper(
                replica.model,
                loss,
                self._plan.table_bound,
                microbatch=replica.settings.microbatch,
                **replica.method.folding,
            )
        return self._clippers[replica.compression]

    def _step(self, client: int, step: int, members: int) -> Tensor:
        replica, plan = self._replica, self._plan
        with self._in_private(f"client {client}", client, step):
            data = self._data_of(client)
            batch = take(data, plan.sample(size_of(data), client, step).to(replica.device))
            if plan.clip_norm is None:
                return replica.method.sketch(replica.gradient(self._task.loss, [batch]), replica.round)
            clipped = self.clipper(batch, replica.method.hash_seed(replica.round))
            table = clipped.table
            self._watch(clipped.norms)
            if plan.count_share:
                table = torch.cat([table, self._counts(clipped.norms).sum(0, keepdim=True)])
            return plan.leave_client(table, client, step, members)

    def _local_steps(self, client: int, members: int) -> Tensor:
        """The sum of the round's tables. Between two of them the client moves by its own, after its noise."""
        replica, steps = self._replica, self._plan.local_steps
        first = replica.round * steps
        table = self._step(client, first, members)
        if steps == 1:
            return table
        shared, total = replica.weights.clone(), table.clone()
        rate = learning_rate(replica.settings, replica.round) * self._plan.clients / replica.setup.expected
        try:
            for step in range(first + 1, first + steps):
                replica.weights.sub_(replica.method.unsketch(table, replica.round), alpha=rate)
                table = self._step(client, step, members)
                total += table
        finally:
            replica.weights.copy_(shared)
        return total

    # The unit is the client

    def _updates(self, clients: Sequence[int]) -> Iterator[Tensor]:
        """Blocks of clipped tables, a row for each client."""
        replica, settings = self._replica, self._replica.settings
        assert settings.local_lr is not None
        sketch = FactoredSketch(replica.method.layout, replica.method.hash_seed(replica.round))
        data = ((kernels.derive(settings.seed, replica.round, client), self._data_of(client)) for client in clients)
        blocks, done = self._training.tables(data, settings.local_lr, sketch), 0
        while done < len(clients):
            with self._in_private("local training", clients[done], replica.round):
                block = self._clipped(next(blocks))
            done += len(block)
            yield block

    def _clipped(self, tables: Tensor) -> Tensor:
        plan = self._plan
        if plan.clip_norm is None:
            return tables
        norms = torch.linalg.vector_norm(tables, dim=1, dtype=torch.float64) * self.gain
        self._watch(norms)
        scales = (plan.table_bound / norms).clamp_(max=1).mul_(self.gain).to(tables.dtype)
        tables.mul_(scales[:, None]).index_fill_(0, (~norms.isfinite()).nonzero()[:, 0], 0)
        return torch.cat([tables, self._counts(norms)[:, None].to(tables.dtype)], 1) if plan.count_share else tables
