"""The clients' step: sample, sketch each example, clip, sum, add worker noise, compress, encode."""

import contextlib
import logging
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fedsketch.clipping.batches import Batch, mapped, size_of, take
from fedsketch.errors import FedsketchError
from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors
from fedsketch.protocol import wire
from fedsketch.protocol.quantising import dequantise, quantise
from fedsketch.protocol.replica import Replica, learning_rate
from fedsketch.protocol.setup import Setup
from fedsketch.protocol.task import Task
from fedsketch.protocol.wire import Kind, Message


@contextlib.contextmanager
def discreetly(who: str) -> Iterator[None]:
    """For code that reads examples. An engine may carry an error to the server, and its text may depend on them."""
    try:
        yield
    except Exception:
        logging.getLogger(__name__).exception("%s failed", who)
        raise FedsketchError(f"{who} failed, and the cause is in its own log") from None


class Clients:
    """The clients that one process holds. They share a replica, whose weights follow the broadcasts alone."""

    def __init__(self, setup: Setup, task: Task, ids: Iterable[int], device: torch.device) -> None:
        self._plan, self._bits, self._task = setup.plan, setup.upload_bits, task
        self._memory: dict[int, Tensors] = {client: {} for client in ids}  # what the method keeps for each
        with discreetly("reading a client's data"):
            self._data, self._epoch = {client: _on(device, task.client_data(client)) for client in self._memory}, 0
        self._last: Kind | None = None  # the last message that was accepted
        self.replica = Replica(setup.settings, task, device)

    def handle(self, data: bytes) -> list[bytes]:
        """Each client's reply. Nothing is answered twice, and no round beyond the plan."""
        replica, message = self.replica, wire.decode(data, self.replica.device)
        current = self._last is not None and message.round == replica.round < self._plan.rounds
        if message.kind == Kind.REQUEST and current and self._last != Kind.REQUEST:
            return self._answers(message.tensors.get("index"))
        if message.kind == Kind.START and self._last is None:
            replica.weights.copy_(message.tensors["weights"])
        elif message.kind == Kind.UPDATE and current:
            broadcast = dequantise(message.tensors)
            for memory in self._memory.values():
                replica.method.settle(broadcast, replica.round, memory)
            replica.apply(broadcast)
        else:
            raise FedsketchError(
                f"a client in round {replica.round} received {message.kind.name} for round {message.round}"
            )
        self._last = message.kind
        return self._uploads() if replica.round < self._plan.rounds else []

    def _encode(self, kind: Kind, client: int, tensors: Tensors) -> bytes:
        return Message(kind, self.replica.round, quantise(tensors, self._bits), client, self.replica.kernels).encode()

    def _answers(self, index: Tensor | None) -> list[bytes]:
        method = self.replica.method
        if index is None or not sparse.is_index(index, method.size):
            raise FedsketchError(f"received a request that does not hold ascending coordinates below {method.size}")
        self._last = Kind.REQUEST
        return [
            self._encode(Kind.ANSWER, client, {"exact": method.answer(index, memory)})
            for client, memory in self._memory.items()
        ]

    def _uploads(self) -> list[bytes]:
        replica, redrawn = self.replica, self._task.redrawn_data
        epoch = int(replica.round * self._plan.local_steps * self._plan.sample_rate)
        if redrawn and epoch != self._epoch:
            with discreetly("reading a client's data"):
                self._data = {client: _on(replica.device, redrawn(client, epoch)) for client in self._memory}
            self._epoch = epoch
        return [
            self._encode(Kind.UPLOAD, client, replica.method.upload(self._local_steps(client), replica.round, memory))
            for client, memory in self._memory.items()
        ]

    def _local_steps(self, client: int) -> Tensor:
        """The sum of the round's tables. Between two of them the client moves by its own, after its noise."""
        replica, steps = self.replica, self._plan.local_steps
        first = replica.round * steps
        table = self._table(client, first)
        if steps == 1:
            return table
        settings, shared, total = replica.settings, replica.weights.clone(), table.clone()
        assert settings.batch_size is not None
        rate = learning_rate(settings, replica.round) * settings.clients / settings.batch_size
        try:
            for step in range(first + 1, first + steps):
                replica.weights.sub_(replica.method.unsketch(table, replica.round), alpha=rate)
                table = self._table(client, step)
                total += table
        finally:
            replica.weights.copy_(shared)
        return total

    def _table(self, client: int, step: int) -> Tensor:
        """The only place that computes on examples: one sample's table, with the worker's noise if it has any."""
        replica, data = self.replica, self._data[client]
        with discreetly(f"client {client}"):
            batch = take(data, self._plan.sample(size_of(data), client, step).to(replica.device))
            if self._plan.clip_norm is None:
                table = replica.method.sketch(replica.gradient(self._task.loss, [batch]), replica.round)
            else:
                table = replica.clipper(batch, replica.method.hash_seed(replica.round)).table
            return self._plan.leave_client(table, client, step)

    def export(self) -> Tensors:
        """All that carries over to the next message, for engines whose processes do not."""
        assert self._last is not None
        owners = {"replica": self.replica.state, **{str(client): memory for client, memory in self._memory.items()}}
        states = {f"{owner}.{name}": x for owner, state in owners.items() for name, x in state.items()}
        return {"weights": self.replica.weights, "progress": torch.tensor([self.replica.round, self._last]), **states}

    def restore(self, state: Tensors | None) -> None:
        """Returns to an exported state, or with None to before the start."""
        replica = self.replica
        replica.round, replica.state, self._last = 0, {}, None
        self._memory = {client: {} for client in self._memory}
        for key, x in (state or {}).items():
            owner, _, name = key.partition(".")
            if key == "weights":
                replica.weights.copy_(x)
            elif key == "progress":
                replica.round, self._last = int(x[0]), Kind(int(x[1]))
            else:
                (replica.state if owner == "replica" else self._memory[int(owner)])[name] = x.to(replica.device)


def _on(device: torch.device, batch: Batch) -> Batch:
    return mapped(batch, lambda x: x.to(device))
