"""The server's step: check, sum, add server noise, turn into a broadcast, update."""

from collections import Counter
from collections.abc import Sequence

import torch

from fedsketch.clipping.batches import mapped, size_of, take
from fedsketch.errors import FedsketchError
from fedsketch.methods.base import Tensors
from fedsketch.protocol import wire
from fedsketch.protocol.replica import Replica
from fedsketch.protocol.setup import Setup
from fedsketch.protocol.task import Task
from fedsketch.protocol.wire import Kind, Message

_EVAL_BATCH = 1000


class Server:
    def __init__(self, setup: Setup, task: Task, device: torch.device) -> None:
        self.setup, self._task = setup, task
        self.replica = Replica(setup.settings, task, device)
        self.kernels = {self.replica.kernels}  # all that the server and the clients have used
        self._test = mapped(task.test_data, lambda x: x.to(device))
        self._state: Tensors = {}
        # A model that mixes examples is refused here, on public data, before any client runs it.
        self.replica.clipper(take(self._test, slice(4)))

    @property
    def expects_uploads(self) -> bool:
        return self.replica.round < self.setup.plan.rounds

    def start(self) -> bytes:
        tensors = {"setup": wire.pack_text(self.setup.as_json()), "weights": self.replica.weights}
        return Message(Kind.START, 0, tensors).encode()

    def step(self, uploads: Sequence[bytes]) -> bytes:
        """One upload from each client, in any order, becomes the round's broadcast."""
        replica, round = self.replica, self.replica.round
        if not self.expects_uploads:
            raise FedsketchError(f"the plan covers {self.setup.plan.rounds} rounds, and they are over")
        total = self.setup.plan.leave_server(self._sum(uploads), round)
        batch_size = self.setup.settings.batch_size  # the public, expected one: the real one is private
        assert batch_size is not None
        broadcast = replica.method.broadcast(total / batch_size, self._state)
        data = Message(Kind.UPDATE, round, broadcast).encode()
        replica.apply(broadcast)
        if not replica.weights.sum().isfinite():
            raise FedsketchError(f"training diverged in round {round + 1}: lower the learning rate")
        return data

    def _sum(self, uploads: Sequence[bytes]) -> torch.Tensor:
        replica = self.replica
        messages = sorted((wire.decode(data, replica.device) for data in uploads), key=lambda m: m.client)
        counts = Counter(message.client for message in messages)
        expected = Counter(range(self.setup.settings.clients))
        if counts != expected:
            raise FedsketchError(
                f"round {replica.round + 1} needs one upload from each client: missing "
                f"{sorted(expected - counts)}, unexpected {sorted(counts - expected)}"
            )
        total = replica.weights.new_zeros(replica.method.cells)
        for message in messages:
            table = message.tensors.get("table")
            if (message.kind, message.round) != (Kind.UPLOAD, replica.round):
                raise FedsketchError(f"client {message.client} did not send an upload for round {replica.round + 1}")
            if table is None or (table.shape, table.dtype) != (total.shape, total.dtype):
                raise FedsketchError(f"client {message.client} did not send a table of {len(total)} float32 values")
            total += table
            self.kernels.add(message.kernels)
        if not total.isfinite().all():
            raise FedsketchError(f"a table in round {replica.round + 1} is not finite: lower the learning rate")
        return total

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """The mean of each metric over the server's test set."""
        model, size = self.replica.model.eval(), size_of(self._test)
        pieces = (take(self._test, slice(start, start + _EVAL_BATCH)) for start in range(0, size, _EVAL_BATCH))
        scores = [self._task.score(model, piece) for piece in pieces]
        model.train()
        return {name: float(torch.cat([score[name] for score in scores]).double().mean()) for name in scores[0]}
