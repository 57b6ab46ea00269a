"""The planted task: one linear layer, and one unit whose gradient is whatever the auditor wants in each round."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.federation.replica import Replica
from fedsketch.methods import Method, WorkerMethod
from fedsketch.methods.base import Tensors, flatten
from fedsketch.privacy.units import UNITS
from fedsketch.problem.task import Task
from fedsketch.settings import Settings
from fedsketch.sketch.factored import FactoredSketch

_HUGE = 1e4  # clip norms
_ITERATIONS = 30
_ROWS = 3  # of a person at one client; each alone would fill the clip norm
_LEAST_SIDE, _CELLS = 16, 24  # the model grows with the compression, so that each row has about this many cells


@dataclass(frozen=True)
class Aim:
    """What an attacker looks for in a round. The vectors have norm 1."""

    gradient: Tensor
    table: Tensor
    upload: Tensor  # what a worker sends of that table
    outputs: Tensor  # the gradient, as weights on the layer's outputs


def _unit(x: Tensor) -> Tensor:
    return x / x.norm().clamp(min=1e-30)


def by_name(parts: Tensors) -> Tensor:
    return flatten({name: parts[name] for name in sorted(parts) if name != "count"})


class Canary:
    def __init__(self, settings: Settings, method: Method) -> None:
        # Whether the broadcast is the noisy mean itself, and no selection from it.
        whole = type(method).broadcast is Method.broadcast or method.broadcasts_sketch(settings.top_k)
        self.is_broadcast_whole = whole and not isinstance(method, WorkerMethod)
        compression = 32 if settings.compression == "auto" else float(settings.compression or 1)
        self.side = max(_LEAST_SIDE, math.ceil(math.sqrt(_CELLS * compression * (settings.rows or 1))))
        self._settings, self._aims = settings, dict[tuple[int, float], Aim]()
        # Until the first round, a gradient in every direction: an aimed sketch takes its bases from that.
        none = torch.zeros(0)
        self.aim = Aim(none, none, none, torch.eye(self.side + 1, self.side))

    def task(self, train_size: int, clients: int, holders: Collection[int] = ()) -> Task:
        """The `holders` have the canary, and there is no other unit: the declared size only sets the rate."""
        has_ids = UNITS[self._settings.unit].has_ids
        rows = _ROWS if has_ids else 1
        inputs = torch.eye(self.side + 1, self.side).repeat(rows, 1, 1)  # the last position reaches the bias alone
        ids = torch.zeros(rows, dtype=torch.int64)

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            assert isinstance(batch, tuple)
            return (model(batch[0]) * self.aim.outputs.to(batch[0].device)).sum((1, 2))

        return Task(
            build_model=lambda: nn.Linear(self.side, self.side),
            loss=loss,
            score=lambda model, batch: {},
            client_data=lambda client: (inputs[: rows * (client in holders)],),
            person_ids=(lambda client: ids[: rows * (client in holders)]) if has_ids else None,
            train_size=train_size,
            clients=clients,
        )

    def turn_to(self, replica: Replica) -> Aim:
        key = (replica.round, replica.compression)
        if key not in self._aims:
            self._aims[key] = self._aligned(replica)
        self.aim = self._aims[key]
        return self.aim

    def _aligned(self, replica: Replica) -> Aim:
        """Power iteration finds a gradient that the round's hash stretches most. Each round has another."""
        method, round, side = replica.method, replica.round, self.side
        random = torch.Generator().manual_seed(round)
        start = torch.randn(len(replica.weights), generator=random)
        if not self.is_broadcast_whole:  # a top k lets one large value through, and hides many small ones
            start[int(torch.randint(side * side, (), generator=random))] = 1e4
        sketch, start = FactoredSketch(method.layout, method.hash_seed(round)), start.to(replica.device)
        parts = {"weight": start[:-side].view(side, side), "bias": start[-side:]}
        for _ in range(_ITERATIONS):
            parts = sketch.unsketch(sketch.sketch(parts))
            norm = flatten(parts).norm()
            parts = {name: x / norm for name, x in parts.items()}
        table, rows = _unit(sketch.sketch(parts)), parts["weight"].T
        outputs = torch.cat([rows, (parts["bias"] - rows.sum(0))[None]]) * _HUGE * (self._settings.clip_norm or 1)
        if not isinstance(method, WorkerMethod):
            return Aim(flatten(parts), table, table, outputs)
        up, down = (by_name(method.decode(method.upload(sign * table, round, {}))).float() for sign in (1, -1))
        return Aim(flatten(parts), table, _unit(up - down), outputs)
