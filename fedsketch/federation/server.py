"""The server's side of the round: ask, check, sum, add server noise, ask again if the method does, and update."""

import functools
import logging
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fedsketch.errors import Diverged, FedsketchError
from fedsketch.federation import uploads, wire
from fedsketch.federation.controller import Controller
from fedsketch.federation.gathering import Gathering, Masked, Plain
from fedsketch.federation.norm_limits import norm_limits
from fedsketch.federation.replica import Replica
from fedsketch.federation.setup import Setup
from fedsketch.federation.wire import Kind, Message
from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.secure_sum import Abandoned, SecureSumServer
from fedsketch.problem.task import Task
from fedsketch.sketch.quantising import dequantise, quantise

_MOST_NAMED = 10  # clients whose first overlong upload gets a line in the log


@dataclass
class Outcome:
    """Of one round. Bytes are for one client that takes part."""

    upload: float = 0
    download: float = 0
    abandoned: str | None = None  # why
    figures: dict[str, float] = field(default_factory=dict)
    total: Tensors = field(default_factory=dict)  # the sum of the uploads, with all its noise
    present: int = 0  # the clients in that sum; a secret if the cohort is


class Server:
    """A round is `open_round`, and then exchanges: `calls`, `receive` and `close_exchange`, until that returns."""

    def __init__(self, setup: Setup, task: Task, device: torch.device) -> None:
        self.setup, self._files = setup, task.files
        self.replica = Replica(setup, task, device)
        self.controller = Controller(self.replica)
        self.dropped: Counter[str] = Counter()  # messages, by their fault
        # Messages that were scaled down, by client. This comes before the server's noise: never store or publish it.
        self.projected: Counter[int] = Counter()
        self._limits = functools.partial(norm_limits, self.replica)
        self.memories: dict[int, Tensors] = {}  # the clients', across a stop
        self._noised = setup.plan.server_noise()
        self._state: Tensors = {}
        self._updates: deque[bytes] = deque()  # the latest, as long as they are smaller than the model
        self._gathering: Gathering | None = None
        self._examples: dict[float, Tensors] = {}

    @property
    def _plan(self) -> Plan:
        """The hub replaces the setup once it knows the nodes."""
        return self.setup.plan

    def start(self) -> bytes:
        """All that a node needs to join."""
        tensors = {"setup": wire.pack_bytes(self.setup.as_json().encode())}
        tensors |= wire.prefixed("file", {name: wire.pack_bytes(data) for name, data in self._files.items()})
        return Message(
            Kind.START, self.replica.round, tensors | wire.prefixed("replica", self.replica.export())
        ).encode()

    def updates_since(self, applied: int) -> list[bytes] | None:
        """None if `start` is the shorter way to catch up."""
        missed = self.replica.applied - applied
        return list(self._updates)[len(self._updates) - missed :] if missed <= len(self._updates) else None

    def example_upload(self) -> Message:
        """Every upload has this one's form and size."""
        replica = self.replica
        if replica.compression not in self._examples:
            zeros = replica.weights.new_zeros(replica.cells_sent)
            self._examples[replica.compression] = uploads.upload(replica, zeros, 0, {})
        return Message(Kind.UPLOAD, replica.round, self._examples[replica.compression], tag=replica.tag)

    def open_round(self) -> bool:
        """False if the round is passed over, because its cohort is too small for a secure sum."""
        replica, plan = self.replica, self._plan
        if replica.round >= plan.rounds:
            raise FedsketchError(f"the plan covers {plan.rounds} rounds, and they are over")
        self._cohort, self._outcome = plan.cohort(replica.round), Outcome()
        course = torch.cat([torch.tensor([self.controller.gain], dtype=torch.float64), replica.fingerprint()])
        self._call: Message | None = Message(
            Kind.ASK, replica.round, {"course": course, **replica.steered()}, 0, replica.tag
        )
        self._outcome.download += len(self._call.encode())
        self._first_mean: Tensors | None = None
        if plan.noise != "shared":
            summand = functools.partial(uploads.summand, replica)
            self._gathering = Plain(self.example_upload(), self._cohort, summand, self._limits)
            return True
        try:
            terms = self.setup.terms(replica.round, replica.cells_sent)
        except FedsketchError:
            replica.round += 1
            return False
        self._gathering = Masked(SecureSumServer(terms), replica.round, replica.tag)
        return True

    @property
    def is_asking(self) -> bool:
        """Whether this is a round's first exchange, which a node may still join."""
        return self._gathering is not None and self._call is not None and self._call.kind == Kind.ASK

    def calls(self, held: range) -> list[bytes]:
        """For a node. Of a secret cohort it learns only which of its own clients are members."""
        call, gathering = self._call, self._gathering
        if call is None:
            assert isinstance(gathering, Masked)
            summer, replica = gathering.summer, self.replica
            clients = [client for client in sorted(gathering.awaited) if client in held]
            calls = [
                Message(Kind.SECURE, replica.round, summer.request(c), c, 0, summer.phase).encode() for c in clients
            ]
            self._outcome.download += sum(map(len, calls)) / len(gathering.awaited | gathering.heard)
            return calls
        if call.kind == Kind.ASK and self._plan.cohorts_are_secret:
            own = torch.tensor([client for client in self._cohort if client in held], dtype=torch.int64)
            call = Message(call.kind, call.round, call.tensors | {"cohort": own}, tag=call.tag)
        return [call.encode()]

    def receive(self, data: bytes, held: range) -> None:
        gathering = self._gathering
        if fault := gathering.receive(data, held, self.replica.device) if gathering else "stale":
            self.dropped[fault] += 1

    def receive_memory(self, data: bytes, held: range) -> None:
        """It goes back to its owner when the run resumes."""
        form = (self.replica.weights.dtype, self.replica.weights.shape)
        try:
            message = wire.decode(data)
        except FedsketchError:
            self.dropped["malformed"] += 1
            return
        if (
            message.client in held
            and len(message.tensors) <= 2
            and all((x.dtype, x.shape) == form for x in message.tensors.values())
        ):
            self.memories[message.client] = message.tensors
        else:
            self.dropped["malformed"] += 1

    def close_exchange(self, reached: int) -> Outcome | None:
        """None if the round needs another. `reached` counts the clients of the nodes that replied, members or not."""
        gathering, plan = self._gathering, self._plan
        assert gathering is not None
        if isinstance(gathering, Masked):
            return self._close_phase(gathering)
        assert isinstance(gathering, Plain)
        self._outcome.upload += gathering.size
        self._log_projections(gathering.excess)
        # Whether a round counts must not depend on a secret cohort, or it would show who was in it.
        present, members = (
            (reached, plan.clients) if plan.cohorts_are_secret else (len(gathering.heard), len(self._cohort))
        )
        if present < plan.min_clients(members):
            return self._abandon(
                f"{present} of {members} clients answered, and the quorum is {plan.min_clients(members)}"
            )
        if self._first_mean is not None:
            return self._update(self._first_mean | self._mean(gathering.total))
        total = gathering.total
        if plan.noise == "server":
            total = uploads.split(self._noised(uploads.joined(total), self.replica.round), self.replica.method.cells)
        return self._use(total, sorted(gathering.heard))

    def _log_projections(self, excess: dict[int, float]) -> None:
        for client, times in excess.items():
            if client not in self.projected and len(self.projected) < _MOST_NAMED:
                logging.getLogger(__name__).warning(
                    "in round %d client %d sent %.3g times the largest norm that an honest client would, and was "
                    "scaled down to it. It is faulty%s",
                    self.replica.round + 1,
                    client,
                    times,
                    ", or there are far more examples than were declared" if self._plan.unit == "example" else "",
                )
            self.projected[client] += 1

    def _close_phase(self, gathering: Masked) -> Outcome | None:
        replica, summer = self.replica, gathering.summer
        self._outcome.upload += gathering.bytes / max(len(gathering.heard), 1)
        try:
            total = summer.advance()
        except Abandoned as reason:
            return self._abandon(str(reason))
        if total is None:
            self._call, self._gathering = None, Masked(summer, replica.round, replica.tag)
            return None
        table = self.setup.grid(len(self._cohort)).decode(total).to(replica.device)
        return self._use(uploads.split(table, replica.method.cells), list(summer.survivors))

    def _mean(self, total: Tensors) -> Tensors:
        dtype = self.replica.weights.dtype
        return {name: (x / self.setup.expected).to(dtype) for name, x in total.items() if name != "count"}

    def _use(self, total: Tensors, present: Sequence[int]) -> Outcome | None:
        """From here on, all is post-processing."""
        replica = self.replica
        self._outcome.total, self._outcome.present = total, len(present)
        self._multiplier = self._plan.total_multiplier(len(self._cohort), len(present))
        mean = self._mean(total)
        requested = replica.method.request(mean, replica.round)
        if requested is None:
            return self._update(mean)
        self._first_mean = mean | {"requested": requested}
        self._call = Message(Kind.REQUEST, replica.round, {"index": sparse.narrow(requested, replica.method.size)})
        self._outcome.download += len(self._call.encode())
        example = quantise({"exact": replica.weights.new_zeros(len(requested))}, self.setup.bits)
        answer = Message(Kind.ANSWER, replica.round, example, tag=replica.tag)
        self._gathering = Plain(answer, present, dequantise, self._limits)
        return None

    def _abandon(self, reason: str) -> Outcome:
        self.replica.round += 1
        self._gathering, self._outcome.abandoned = None, reason
        return self._outcome

    def _update(self, mean: Tensors) -> Outcome:
        replica, round, outcome = self.replica, self.replica.round, self._outcome
        broadcast = quantise(replica.method.broadcast(mean, round, self._state), self.setup.settings.bits or 32)
        update = Message(Kind.UPDATE, round, broadcast | replica.steered(), tag=replica.applied)
        self._updates.append(update.encode())
        replica.apply(update)
        if not replica.weights.sum().isfinite():
            raise Diverged(f"training diverged in round {round + 1}")
        outcome.figures = self.controller.observe(outcome.total, self._multiplier)
        # A sampled client keeps nothing, so it must fetch the weights.
        outcome.download += replica.weights.nbytes if self._plan.has_cohorts else len(self._updates[-1])
        room = sum(x.nbytes for x in replica.export().values())
        while len(self._updates) > 1 and sum(map(len, self._updates)) > room:
            self._updates.popleft()
        self._gathering = None
        return outcome

    def export(self) -> Tensors:
        """Between rounds. All of it comes after the noise."""
        parts = {"replica": self.replica.export(), "method": self._state, "steering": self.controller.export()}
        tensors = {key: x for part, state in parts.items() for key, x in wire.prefixed(part, state).items()}
        return tensors | wire.of_clients("memory", self.memories)

    def restore(self, tensors: Tensors) -> None:
        self.replica.restore(wire.under("replica", tensors))
        self.controller.restore(wire.under("steering", tensors))
        self._state = {name: x.to(self.replica.device) for name, x in wire.under("method", tensors).items()}
        self.memories = wire.by_client(wire.under("memory", tensors))
