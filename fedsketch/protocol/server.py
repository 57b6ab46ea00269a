"""The server's step: check, sum, add server noise, ask again if the method does, broadcast, update."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch

from fedsketch.clipping.batches import mapped, size_of, take
from fedsketch.errors import FedsketchError
from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors
from fedsketch.protocol import wire
from fedsketch.protocol.quantising import dequantise, quantise
from fedsketch.protocol.replica import Replica
from fedsketch.protocol.setup import Setup
from fedsketch.protocol.task import Task
from fedsketch.protocol.wire import Kind, Message

_EVAL_BATCH = 1000


def _form(tensors: Tensors) -> str:
    return " and ".join(
        f"{name!r} as {' x '.join(map(str, x.shape))} {str(x.dtype).removeprefix('torch.')} values"
        for name, x in sorted(tensors.items())
    )


class Server:
    def __init__(self, setup: Setup, task: Task, device: torch.device) -> None:
        self.setup, self._task = setup, task
        self.replica = Replica(setup.settings, task, device)
        self.kernels = {self.replica.kernels}  # all that the server and the clients have used
        self._test = mapped(task.test_data, lambda x: x.to(device))
        self._state: Tensors = {}
        self._pending: Tensors | None = None  # the first exchange's mean, while the second is under way
        method = self.replica.method
        self._upload_form = self._form_of(method.upload(self.replica.weights.new_zeros(method.cells), 0, {}))
        # A model that mixes examples is refused here, on public data, before any client runs it.
        self.replica.clipper(take(self._test, slice(4)))

    @property
    def expects_uploads(self) -> bool:
        return self.replica.round < self.setup.plan.rounds

    def start(self) -> bytes:
        tensors = {"setup": wire.pack_text(self.setup.as_json()), "weights": self.replica.weights}
        return Message(Kind.START, 0, tensors).encode()

    def step(self, uploads: Sequence[bytes]) -> bytes:
        """One message from each client, in any order, becomes a second request or the round's broadcast."""
        plan, method, round = self.setup.plan, self.replica.method, self.replica.round
        if not self.expects_uploads:
            raise FedsketchError(f"the plan covers {plan.rounds} rounds, and they are over")
        if self._pending is not None:
            example = {"exact": self.replica.weights.new_zeros(len(self._pending["requested"]))}
            answers = self._sum(uploads, Kind.ANSWER, self._form_of(example), lambda answer: answer)
            mean, self._pending = self._pending | self._mean(answers), None
            return self._update(mean)
        total = self._sum(uploads, Kind.UPLOAD, self._upload_form, method.summand)
        if plan.uploads_await_noise:
            total = {"table": plan.leave_server(total["table"], round)}
        mean = self._mean(total)
        requested = method.request(mean, round)
        if requested is None:
            return self._update(mean)
        self._pending = mean | {"requested": requested}
        return Message(Kind.REQUEST, round, {"index": sparse.narrow(requested, method.size)}).encode()

    def _mean(self, total: Tensors) -> Tensors:
        batch_size = self.setup.settings.batch_size  # the public, expected one: the real one is private
        assert batch_size is not None
        return {name: x / batch_size for name, x in total.items()}

    def _update(self, mean: Tensors) -> bytes:
        replica, round = self.replica, self.replica.round
        broadcast = quantise(replica.method.broadcast(mean, round, self._state), self.setup.settings.bits)
        data = Message(Kind.UPDATE, round, broadcast).encode()
        replica.apply(dequantise(broadcast))
        if not replica.weights.sum().isfinite():
            raise FedsketchError(f"training diverged in round {round + 1}: lower the learning rate")
        return data

    def _form_of(self, upload: Tensors) -> str:
        return _form(quantise(upload, self.setup.upload_bits))

    def _sum(self, uploads: Sequence[bytes], kind: Kind, form: str, summand: Callable[[Tensors], Tensors]) -> Tensors:
        replica = self.replica
        messages = sorted((wire.decode(data, replica.device) for data in uploads), key=lambda m: m.client)
        counts = Counter(message.client for message in messages)
        expected = Counter(range(self.setup.settings.clients))
        if counts != expected:
            raise FedsketchError(
                f"round {replica.round + 1} needs one upload from each client: missing "
                f"{sorted(expected - counts)}, unexpected {sorted(counts - expected)}"
            )
        total: Tensors = {}
        for message in messages:
            sender, tensors = f"client {message.client}", message.tensors
            if (message.kind, message.round) != (kind, replica.round):
                raise FedsketchError(f"{sender} did not send an {kind.name.lower()} for round {replica.round + 1}")
            if _form(tensors) != form:
                raise FedsketchError(f"{sender} did not send {form}")
            if "index" in tensors and not sparse.is_index(tensors["index"], replica.method.size):
                raise FedsketchError(f"{sender} did not send ascending coordinates below {replica.method.size}")
            for name, x in summand(dequantise(tensors)).items():
                total[name] = total[name].add_(x) if name in total else x.clone()
            self.kernels.add(message.kernels)
        if not all(x.isfinite().all() for x in total.values()):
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
