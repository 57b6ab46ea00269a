"""The query of DP-FedAvg: a client trains on its own, and the sketch of its whole update is clipped."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fedsketch import kernels
from fedsketch.clipping.batches import Batch, LossFn
from fedsketch.clipping.model import layout_of
from fedsketch.clipping.modes import as_scale
from fedsketch.clipping.ranges import range_checks
from fedsketch.privacy.mechanisms.base import Bounded
from fedsketch.queries.base import Query, Step
from fedsketch.queries.data import ClientData
from fedsketch.queries.local_training import LocalTraining
from fedsketch.sketch.factored import FactoredSketch


class Updates(Query):
    """For a trusted server: many clients train in one pass. The public `seed` orders each client's examples."""

    def __init__(
        self, model: nn.Module, loss: LossFn, data: ClientData, training: LocalTraining, lr: float, seed: int
    ) -> None:
        super().__init__(model, loss, data)
        self._training, self._lr, self._seed = training, lr, seed
        self._layout = functools.cache(lambda folding: layout_of(model, *folding))

    def _client(self, client: int, round: int) -> tuple[int, Batch]:
        return kernels.derive(self._seed, round, client), self.data.of(client, round).batch

    def _sketch(self, step: Step) -> FactoredSketch:
        return FactoredSketch(self._layout(step.folding), step.hash_seed)

    def bounded_sums(self, clients: Sequence[int], step: Step) -> Iterator[Bounded]:
        stream = (self._client(client, step.round) for client in clients)
        blocks, done = self._training.tables(stream, self._lr, self._sketch(step)), 0
        while done < len(clients):
            with self.data.in_private("local training", clients[done], step.round):
                block = self._clipped(next(blocks), step.clip_scale)
            done += len(block)
            yield from map(Bounded, block)

    def _clipped(self, sketches: Tensor, clip_scale: float) -> Tensor:
        """Takes a row for each client. One that is not finite becomes zero."""
        plan = self._plan
        if plan.clip_norm is None:
            return sketches
        norms = torch.linalg.vector_norm(sketches, dim=1, dtype=torch.float64) * clip_scale
        self._warn_if_not_finite(norms)
        scales = as_scale((plan.sketch_bound / norms).clamp_(max=1).mul_(clip_scale), sketches.dtype)
        sketches.mul_(scales[:, None]).index_fill_(0, (~norms.isfinite()).nonzero()[:, 0], 0)
        if not plan.count_share:
            return sketches
        return torch.cat([sketches, self._counts(norms)[:, None].to(sketches.dtype)], 1)


class StrictUpdates(Updates):
    """Each client trains alone, and is clipped in float64. One on which the model fails sends zero."""

    def bounded_sums(self, clients: Sequence[int], step: Step) -> Iterator[Bounded]:
        sketch, device = self._sketch(step), self.data.device
        for client in clients:
            with self.data.in_private("local training", client, step.round):
                update = torch.full((sketch.layout.cells,), torch.nan, dtype=torch.float64, device=device)
                with self._failure_is_logged(client):
                    own = self._client(client, step.round)
                    with range_checks(device):
                        update = self._training.table_alone(own, self._lr, sketch).double()
                (clipped,) = self._clipped(update[None], step.clip_scale)
            yield Bounded(clipped)
