"""The clients' step: sample, sketch each example, clip, sum, add worker noise, encode."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from fedsketch.clipping.batches import Batch, mapped, size_of, take
from fedsketch.errors import FedsketchError
from fedsketch.methods.base import Tensors
from fedsketch.protocol import wire
from fedsketch.protocol.replica import Replica
from fedsketch.protocol.setup import Setup
from fedsketch.protocol.task import Task
from fedsketch.protocol.wire import Kind, Message

_UNCLIPPED_MICROBATCH = 1024


class Clients:
    """The clients that one process holds. They share a replica, whose weights follow the broadcasts alone."""

    def __init__(self, setup: Setup, task: Task, ids: Iterable[int], device: torch.device) -> None:
        self._plan, self._task = setup.plan, task
        self._data = {client: mapped(task.client_data(client), lambda x: x.to(device)) for client in ids}
        self._started = False
        self.replica = Replica(setup.settings, task, device)

    def handle(self, data: bytes) -> list[bytes]:
        """Each client's upload for the next round. No round is answered twice, and none beyond the plan."""
        replica, message = self.replica, wire.decode(data, self.replica.device)
        if message.kind == Kind.START and not self._started:
            replica.weights.copy_(message.tensors["weights"])
            self._started = True
        elif message.kind == Kind.UPDATE and self._started and message.round == replica.round < self._plan.rounds:
            replica.apply(message.tensors)
        else:
            raise FedsketchError(
                f"a client in round {replica.round} received {message.kind.name} for round {message.round}"
            )
        return [self._upload(client) for client in self._data] if replica.round < self._plan.rounds else []

    def _upload(self, client: int) -> bytes:
        try:
            return self._encoded_table(client)
        except Exception:  # an engine may carry the error to the server, and its text may depend on the batch
            logging.getLogger(__name__).exception("client %d failed", client)
            raise FedsketchError(f"client {client} failed, and the cause is in its own log") from None

    def _encoded_table(self, client: int) -> bytes:
        replica, data = self.replica, self._data[client]
        batch = take(data, self._plan.sample(size_of(data), client, replica.round).to(replica.device))
        if self._plan.clip_norm is None:
            table = replica.method.sketch(self._gradient(batch), replica.round)
        else:
            table = replica.clipper(batch, replica.method.hash_seed(replica.round)).table
        table = self._plan.leave_client(table, client, replica.round)
        return Message(Kind.UPLOAD, replica.round, {"table": table}, client, replica.kernels).encode()

    def _gradient(self, batch: Batch) -> Tensors:
        replica = self.replica
        step = replica.settings.microbatch or _UNCLIPPED_MICROBATCH
        replica.model.zero_grad()
        for start in range(0, size_of(batch), step):
            self._task.loss(replica.model, take(batch, slice(start, start + step))).sum().backward()
        return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in replica.parameters.items()}

    def export(self) -> Tensors:
        """All that carries over to the next round, for engines whose processes do not."""
        state = {f"method.{name}": x for name, x in self.replica.state.items()}
        return {"weights": self.replica.weights, "round": torch.tensor([self.replica.round]), **state}

    def restore(self, state: dict[str, Tensor] | None) -> None:
        """Returns to an exported state, or with None to before the start."""
        replica, self._started = self.replica, state is not None
        replica.round, replica.state = 0, {}
        for name, x in (state or {}).items():
            if name == "weights":
                replica.weights.copy_(x)
            elif name == "round":
                replica.round = int(x)
            else:
                replica.state[name.removeprefix("method.")] = x.to(replica.device)
