"""The query of DP-SGD: a client samples its units, and sums the clipped sketches of their gradients."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.clipping import Clipper
from fedsketch.clipping.batches import Batch, LossFn, size_of, take
from fedsketch.clipping.checks import generator_states
from fedsketch.clipping.clipper import Clipped
from fedsketch.clipping.model import trainable
from fedsketch.clipping.strict import StrictClipper
from fedsketch.privacy.mechanisms.base import Bounded
from fedsketch.privacy.redaction import redact_errors
from fedsketch.privacy.units import Rows
from fedsketch.queries.base import Query, Step
from fedsketch.queries.data import ClientData
from fedsketch.sketch.layout import Folding

_UNCLIPPED_MICROBATCH = 1024
_MOST_CELLS = 1 << 22  # in the tables of clients that share passes


class Gradients(Query):
    """Each client's examples have passes of their own, with at most `microbatch` examples in each."""

    def __init__(self, model: nn.Module, loss: LossFn, data: ClientData, microbatch: int | None) -> None:
        super().__init__(model, loss, data)
        self._microbatch, self._clip_scale = microbatch, 1.0
        self._clippers: dict[Folding, Clipper | StrictClipper] = {}

    def clipper(self, folding: Folding) -> Clipper | StrictClipper:
        if folding not in self._clippers:
            self._clippers[folding] = self._new_clipper(self._scaled if self._plan.count_share else self._loss, folding)
        return self._clippers[folding]

    def _new_clipper(self, loss: LossFn, folding: Folding) -> Clipper | StrictClipper:
        return Clipper(self._model, loss, self._plan.sketch_bound, microbatch=self._microbatch)._with_folding(folding)

    def _scaled(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._loss(model, batch) * self._clip_scale

    def bounded_sums(self, clients: Sequence[int], step: Step) -> Iterator[Bounded]:
        for client in clients:
            with self.data.in_private(f"client {client}", client, step.number):
                total = self._sum(self.data.sample(client, step.round, step.number), step)
            yield Bounded(total)

    def _sum(self, rows: Rows, step: Step) -> Tensor:
        self._clip_scale = step.clip_scale
        clipper, (batch, units) = self.clipper(step.folding), rows
        clipped = clipper(batch, step.hash_seed) if units is None else clipper.by_unit(batch, units, step.hash_seed)
        return self._with_count(clipped)

    def _with_count(self, clipped: Clipped) -> Tensor:
        self._warn_if_not_finite(clipped.norms)
        if not self._plan.count_share:
            return clipped.table
        return torch.cat([clipped.table, self._counts(clipped.norms).sum(0, keepdim=True)])


class SharedGradients(Gradients):
    """For a trusted server: the clients of a process share passes, and each still has its own sample and table.

    Another client's example then has as much say in an example's rounding as one of the same client has.
    """

    _shares = True  # until the model draws from seeded generators

    def bounded_sums(self, clients: Sequence[int], step: Step) -> Iterator[Bounded]:
        clipper = self.clipper(step.folding)
        assert isinstance(clipper, Clipper)
        most = max(1, _MOST_CELLS // clipper._sketch.layout.cells)
        for run in self.data.can_share(clients):
            for some in (run[start : start + most] for start in range(0, len(run), most)):
                totals = self._together(clipper, some, step) if self._shares and len(some) > 1 else None
                yield from super().bounded_sums(some, step) if totals is None else map(Bounded, totals)

    def _together(self, clipper: Clipper, clients: list[int], step: Step) -> list[Tensor] | None:
        """None if the model draws from seeded generators: a repeatable run must not depend on who shares a process."""
        self._clip_scale, who = step.clip_scale, f"a pass of clients {clients[0]} to {clients[-1]}"
        with self.data.in_private(who, *clients, step.number):
            batch, sizes = self.data.shared_sample(clients, step.round, step.number)
            before = self._seeded_states()
            try:
                totals = list(map(self._with_count, clipper._by_client(batch, sizes, step.hash_seed)))
            except Exception as error:
                failure = error
            else:
                self._shares = self._seeded_states() == before
                return totals if self._shares else None
        for client, size, end in zip(clients, sizes, itertools.accumulate(sizes), strict=True):
            with self.data.in_private(f"client {client}", client, step.number):  # only to name the one that fails
                self._sum(Rows(take(batch, slice(end - size, end)), None), step)
        with redact_errors(who):
            raise failure

    def _seeded_states(self) -> object:
        if self._plan.noise is not None and not self._plan.is_void:
            return None
        return generator_states(self.data.device), random.getstate(), repr(np.random.get_state())


class StrictGradients(Gradients):
    """Every pass has `microbatch` rows, and the sum is in float64."""

    def _new_clipper(self, loss: LossFn, folding: Folding) -> StrictClipper:
        assert self._microbatch
        return StrictClipper(self._model, loss, self._plan.sketch_bound, self._microbatch, **folding._asdict())


class UnclippedGradients(Gradients):
    """For runs without privacy or a clip norm. `sketch` takes the whole batch's gradient, and the round."""

    def __init__(
        self,
        model: nn.Module,
        loss: LossFn,
        data: ClientData,
        microbatch: int | None,
        sketch: Callable[[dict[str, Tensor], int], Tensor],
    ) -> None:
        assert data.plan.noise is None
        super().__init__(model, loss, data, microbatch)
        self._sketch = sketch

    def _sum(self, rows: Rows, step: Step) -> Tensor:
        return self._sketch(summed_gradient(self._model, self._loss, [rows.batch], self._microbatch), step.round)


def summed_gradient(
    model: nn.Module, loss: LossFn, batches: Iterable[Batch], microbatch: int | None = None
) -> dict[str, Tensor]:
    """By parameter, over all the examples, and not clipped."""
    step = microbatch or _UNCLIPPED_MICROBATCH
    model.zero_grad()
    for batch in batches:
        for start in range(0, size_of(batch), step):
            loss(model, take(batch, slice(start, start + step))).sum().backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trainable(model).items()}
