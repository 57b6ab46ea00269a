"""The only code that computes on examples: sample, sketch, clip, sum, and add the client's noise.

A table leaves here with the count for the adaptive clip norm, if there is one, as its last cell. The two have one
bound and one noise, so they are one release.

Where the server is not trusted, the work is *strict* (docs/privacy.md): a unit's table depends on no other unit, not
even in its rounding, and no unit can make the node fail.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch import kernels
from fedsketch.clipping import Clipper
from fedsketch.clipping.batches import Batch, LossFn, form_of, mapped, size_of, take
from fedsketch.clipping.modes import as_scale
from fedsketch.clipping.ranges import range_checks
from fedsketch.clipping.strict import StrictClipper, refuse_broken_model, whole_tiles
from fedsketch.errors import FedsketchError
from fedsketch.federation.replica import Replica, learning_rate
from fedsketch.kernels.reference import wide
from fedsketch.privacy.draws import secret_draws
from fedsketch.problem.datasets import refusing_mixed_types
from fedsketch.problem.task import Task
from fedsketch.queries.local_training import LocalTraining
from fedsketch.settings import OWN_FILES
from fedsketch.sketch.factored import FactoredSketch

_LOG = logging.getLogger(__name__)
_WIDTH = 288  # examples in a strict pass, if nothing is known of the batch: 256 and two deviations


@dataclass(frozen=True)
class Operator:
    """What a node's own operator has chosen, and no server can change."""

    has_ledger: bool = False
    runs_the_server: bool = False  # as in a simulation, where the server's settings are the operator's own
    microbatch: int | None = None


def _seldom_exceeded(mean: float) -> int:
    """Of the size of a Poisson sample."""
    return math.ceil(mean + 2 * math.sqrt(mean))


class Redacted(FedsketchError):
    """Stands in for an error that must stay in this process. That is its `__context__`, which is never printed."""

    ENDING = ", and the cause is in its own log"


@contextlib.contextmanager
def redact_errors(who: str) -> Iterator[None]:
    """For code that reads examples. An engine may carry an error to the server, and its text may depend on them."""
    try:
        yield
    except Exception as error:
        _LOG.error("%s failed: %s", who, error, exc_info=not isinstance(error, FedsketchError))
        raise Redacted(f"{who} failed{Redacted.ENDING}") from None


class Tables:
    """`gain` multiplies every gradient before it is clipped, which is how the clip norm adapts."""

    def __init__(self, replica: Replica, task: Task, held: Sequence[int], operator: Operator | None = None) -> None:
        self._replica, self._task, self._plan = replica, task, replica.setup.plan
        self._operator = operator = operator or Operator()
        self.gain = 1.0
        self.before_noise: Callable[[Tensor], None] = lambda table: None  # for the audit
        self._data: dict[int, Batch] = {}
        self._epoch, self._warned = 0, False
        self._clippers: dict[float, Clipper] = {}
        self._strict_clippers: dict[float, StrictClipper] = {}
        settings, plan = replica.settings, self._plan
        self._strict = plan.noise in ("worker", "shared") or (operator.has_ledger and plan.noise is not None)
        self._microbatch = operator.microbatch if self._strict and not operator.runs_the_server else settings.microbatch
        if plan.unit == "client":
            steps, size = settings.local_steps or 1, settings.local_batch_size
            expected = min(len(held), _seldom_exceeded(replica.setup.expected * len(held) / plan.clients))
            self._training = LocalTraining(replica.model, task.loss, steps, size, self._microbatch, expected)
        self._check_data(held)

    def _check_data(self, clients: Sequence[int]) -> None:
        """What cannot be read is refused before any round. So is an unfit model, where that tells no one else."""
        vets = self._strict and self._operator.runs_the_server
        if self._plan.has_cohorts and self._replica.settings.task not in OWN_FILES:
            clients = clients[:vets]  # a population may be made on demand
        with self._in_private("reading a client's data"):
            forms = {form_of(data): take(data, []) for data in map(self._data_of, clients) if size_of(data)}
        for form in forms.values() if vets else ():
            usual = self._replica.settings.local_batch_size or 3
            refuse_broken_model(self._replica.model, self._task.loss, form, min(usual, self._microbatch or usual))
            if self._plan.unit == "example":
                self._strict_clipper.shape_for(form, may_refuse=True)

    def of(self, clients: Sequence[int], members: int) -> Iterator[Tensor]:
        """Each client's table for the replica's round, in a cohort of `members`."""
        if self._plan.unit == "example":
            yield from (self._local_steps(client, members) for client in clients)
            return
        blocks = map(self._update_alone, clients) if self._strict else self._updates(clients)
        for client, row in zip(clients, (row for block in blocks for row in block), strict=True):
            yield self._released(row, client, self._replica.round, members)

    def _released(self, table: Tensor, client: int, step: int, members: int) -> Tensor:
        """A strict table is float64 until it has its noise. The secure sum does its own rounding."""
        self.before_noise(table)
        table = self._plan.leave_client(table, client, step, members)
        return (
            table.to(wide(self._replica.weights[:0]).dtype) if self._strict and self._plan.noise != "shared" else table
        )

    def _data_of(self, client: int) -> Batch:
        """Sampled clients are not kept, so that memory does not grow with the population."""
        plan, redrawn = self._plan, self._task.redrawn_data
        epoch = int(self._replica.round * plan.local_steps * plan.sample_rate) if redrawn else 0
        if epoch != self._epoch:
            self._data, self._epoch = {}, epoch
        if client in self._data:
            return self._data[client]
        with refusing_mixed_types() if self._strict and plan.unit == "example" else contextlib.nullcontext():
            data = redrawn(client, epoch) if redrawn else self._task.client_data(client)
        data = mapped(data, lambda x: x.to(self._replica.device))
        return data if plan.has_cohorts else self._data.setdefault(client, data)

    @contextlib.contextmanager
    def _in_private(self, who: str, *purpose: object) -> Iterator[None]:
        with redact_errors(who), secret_draws(self._plan.source("draws", *purpose), self._replica.device):
            yield

    def _watch(self, norms: Tensor) -> None:
        """In this process's log alone."""
        if not self._warned and not norms.isfinite().all():
            self._warned, unit = True, self._plan.unit
            _LOG.warning("some %ss add nothing, as the model fails on them or their gradient is not finite", unit)

    def _counts(self, norms: Tensor) -> Tensor:
        """Up for a unit that was left whole, and down for one that was clipped. A client with no data sends zero."""
        plan = self._plan
        assert plan.clip_norm is not None
        counted = norms.isfinite() & (norms > 0) if plan.unit == "client" else norms.isfinite()
        signs = torch.where(norms <= plan.table_bound, 1.0, -1.0).to(norms.dtype)
        return signs.mul_(counted) * plan.count_share * plan.clip_norm

    # The unit is the example

    @property
    def _loss(self) -> LossFn:
        loss = self._task.loss
        return (lambda model, batch: loss(model, batch) * self.gain) if self._plan.count_share else loss

    @property
    def clipper(self) -> Clipper:
        """The ordinary one, for a trusted server or public examples."""
        replica, bound = self._replica, self._plan.table_bound
        if replica.compression not in self._clippers:
            self._clippers[replica.compression] = Clipper(
                replica.model, self._loss, bound, microbatch=replica.settings.microbatch, **replica.method.folding
            )
        return self._clippers[replica.compression]

    @property
    def _strict_clipper(self) -> StrictClipper:
        replica, plan, width = self._replica, self._plan, _WIDTH
        if replica.compression not in self._strict_clippers:
            if self._operator.runs_the_server:
                width = whole_tiles(_seldom_exceeded(replica.setup.expected / plan.clients))
            self._strict_clippers[replica.compression] = StrictClipper(
                replica.model, self._loss, plan.table_bound, self._microbatch or width, **replica.method.folding
            )
        return self._strict_clippers[replica.compression]

    def _step(self, client: int, step: int, members: int) -> Tensor:
        replica, plan = self._replica, self._plan
        with self._in_private(f"client {client}", client, step):
            data = self._data_of(client)
            batch = take(data, plan.sample(size_of(data), client, step).to(replica.device))
            if plan.clip_norm is None:
                return replica.method.sketch(replica.gradient(self._task.loss, [batch]), replica.round)
            clipper = self._strict_clipper if self._strict else self.clipper
            clipped = clipper(batch, replica.method.hash_seed(replica.round))
            table = clipped.table
            self._watch(clipped.norms)
            if plan.count_share:
                table = torch.cat([table, self._counts(clipped.norms).sum(0, keepdim=True)])
            return self._released(table, client, step, members)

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

    def _job_of(self, client: int) -> tuple[int, Batch]:
        return kernels.derive(self._replica.settings.seed, self._replica.round, client), self._data_of(client)

    @property
    def _sketch(self) -> FactoredSketch:
        return FactoredSketch(self._replica.method.layout, self._replica.method.hash_seed(self._replica.round))

    def _update_alone(self, client: int) -> Tensor:
        """A block of one clipped table, in float64. A client on which the model fails sends zero."""
        replica, lr = self._replica, self._replica.settings.local_lr
        assert lr is not None
        with self._in_private("local training", client, replica.round):
            try:
                job = self._job_of(client)
                with range_checks(replica.device):
                    table = self._training.table_alone(job, lr, self._sketch).double()
            except Exception:
                if not self._warned:
                    _LOG.exception("the model fails on client %d", client)
                table = replica.weights.new_full((replica.method.cells,), torch.nan, dtype=torch.float64)
            return self._clipped(table[None])

    def _updates(self, clients: Sequence[int]) -> Iterator[Tensor]:
        """Blocks of clipped tables, a row for each client."""
        replica, lr = self._replica, self._replica.settings.local_lr
        assert lr is not None
        blocks, done = self._training.tables(map(self._job_of, clients), lr, self._sketch), 0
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
        scales = as_scale((plan.table_bound / norms).clamp_(max=1).mul_(self.gain), tables.dtype)
        tables.mul_(scales[:, None]).index_fill_(0, (~norms.isfinite()).nonzero()[:, 0], 0)
        return torch.cat([tables, self._counts(norms)[:, None].to(tables.dtype)], 1) if plan.count_share else tables
