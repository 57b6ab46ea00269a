"""The server's side of the wire: it turns the round's exchanges into messages, and checks those that come back."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fedsketch.errors import Abandoned, FedsketchError
from fedsketch.federation import runs, sessions, wire
from fedsketch.federation.catch_up import Broadcasts, ChangedTables
from fedsketch.federation.held import HeldReplica, replica_of
from fedsketch.federation.replica import first_weights_are_public
from fedsketch.federation.round import Outcome, play_round, play_stage
from fedsketch.federation.setup import Setup
from fedsketch.federation.wire import Kind, Message
from fedsketch.kernels.device_faults import is_device_fault
from fedsketch.methods.base import Tensors
from fedsketch.privacy.mechanisms.exchange import Exchange, Steps
from fedsketch.privacy.secure_sum.signed import Keyring
from fedsketch.problem.task import Task

_MOST_NAMED = 10  # clients whose first overlong upload gets a line in the log
_SLACK = 1024  # bytes by which headers may differ
MOST_MEMORY = 4  # times the model's bytes, in what a method keeps for a client


@dataclass
class _Round:
    """One that is under way."""

    steps: Steps[Outcome]
    exchange: Exchange
    ask: Message | None  # the call of the first exchange, while that lasts
    number: int  # in messages
    tag: int
    reply_size: int = 0  # in this exchange
    upload: float = 0
    download: float = 0


class Server:
    """A round is `open_round`, and then exchanges: `calls`, `receive` and `close_exchange`, until that returns."""

    def __init__(self, setup: Setup, task: Task, device: torch.device) -> None:
        self.replica, self._files = replica_of(setup, task, device), task.files
        self._first_is_public = first_weights_are_public(task)
        self.replica.aim()
        self.adopt(setup)
        self.controllers = setup.build_controllers(self.replica)
        self.run = runs.Run()
        self.dropped: Counter[str] = Counter()  # messages, by their fault
        # Messages that were scaled down, by client. This comes before the server's noise: never store or publish it.
        self.projected: Counter[int] = Counter()
        self.memories: dict[int, Tensors] = {}  # the clients', across a stop
        self.keyring: Keyring | None = None  # the roster's, if it has one
        self.keys: dict[int, bytes] = {}  # for the signed secure sum: those of the clients that are there
        self.missed: set[int] = set()  # the clients that did not answer the latest exchange
        self._state: Tensors = {}  # the method's
        self._round: _Round | None = None
        self._introduction = len(self.start()) if isinstance(self.replica, HeldReplica) else 0
        self.catch_up = self._new_catch_up()

    def _new_catch_up(self) -> Broadcasts:
        replica = self.replica
        return ChangedTables(replica, self._introduction) if isinstance(replica, HeldReplica) else Broadcasts(replica)

    def adopt(self, setup: Setup) -> None:
        """The plan gains the number of nodes once that is known."""
        self.setup = self.replica.setup = setup
        self._mechanism = setup.plan.mechanism

    def start(self, has_first: bool = True) -> bytes:
        """All that a node needs to join. If it `has_first` weights that are the run's, tables may do for the model."""
        tensors = {"setup": wire.pack_bytes(self.setup.text.encode()), **runs.as_tensors(self.run.id)}
        tensors |= wire.prefixed("file", {name: wire.pack_bytes(data) for name, data in self._files.items()})
        tensors |= wire.prefixed("replica", self.replica.for_a_start(has_first and self._first_is_public))
        return Message(Kind.START, self.replica.round, tensors).encode()

    def updates_since(self, version: int) -> list[bytes] | None:
        """None if `start` is the shorter way to catch up."""
        return self.catch_up.since(version)

    def spares(self, held: range) -> bool:
        """Whether the node with these clients needs nothing in this exchange, not even the model."""
        assert self._round is not None
        return self.catch_up.spares_idle_nodes and not any(client in held for client in self._round.exchange.members)

    def open_round(self) -> bool:
        """False if the round is passed over, because the mechanism cannot take its cohort."""
        replica, plan = self.replica, self.setup.plan
        if replica.round >= plan.rounds:
            raise FedsketchError(f"the plan covers {plan.rounds} rounds, and they are over")
        try:
            return self._open(
                play_round(replica, self._mechanism, self._cohort(), self._state, self.controllers), replica.ask()
            )
        except Abandoned:
            replica.round += 1
            return False

    def open_stage(self, index: int) -> bool:
        return self._open(play_stage(self.replica, index, self._cohort()), self.replica.ask(index))

    def _cohort(self) -> Sequence[int]:
        """A secret one is drawn here, once for each round."""
        return sorted(self.keys) if self._mechanism.needs_keys else self.setup.plan.cohorts.members(self.replica.round)

    def signed_keys(self, hello: Tensors, held: range) -> dict[int, bytes]:
        """Those that a node announces. One that the others would refuse is refused here, if there is a roster."""
        if not self._mechanism.needs_keys:
            return {}
        keys, run = sessions.keys_in(hello), sessions.digest_of_run(self.setup.text, self.run.id, self._files)
        if sorted(keys) != list(held):
            raise FedsketchError("it has no key for the secure sum")
        for client, key in keys.items() if self.keyring else ():
            assert self.keyring
            self.keyring.require_usable(run, client, key)
        return keys

    def _open(self, steps: Steps[Outcome], ask: Message) -> bool:
        ask = replace(ask, tensors=ask.tensors | sessions.as_tensors(self.keys))
        self._round = _Round(steps, next(steps), ask, ask.round, ask.tag)
        self._meter(self._round)
        return True

    @property
    def is_asking(self) -> bool:
        """Whether this is a round's first exchange, which a node may still join."""
        return self._round is not None and self._round.ask is not None

    @property
    def largest_reply(self) -> int:
        """In bytes: a reply in this exchange, or a client's memory."""
        return max(self._round.reply_size if self._round else 0, MOST_MEMORY * self.replica.weights.nbytes) + _SLACK

    def calls(self, held: range) -> list[bytes]:
        """For the node with these clients. Of a secret cohort it learns only which of them are members."""
        assert self._round is not None
        ask, exchange = self._round.ask, self._round.exchange
        if ask is None:
            kind, requests = wire.CALLS[exchange.topic], exchange.requests(held).items()
            return [Message(kind, self._round.number, x, client, 0, exchange.phase).encode() for client, x in requests]
        if self.setup.plan.cohorts.secret:
            own = torch.tensor([client for client in exchange.members if client in held], dtype=torch.int64)
            ask = replace(ask, tensors=ask.tensors | {"cohort": own})
        return [ask.encoded]

    def _meter(self, round: _Round) -> None:
        """Counts an exchange's bytes for one member. They do not depend on who answers, which may be a secret."""
        round.reply_size = wire.size_of(round.exchange.example)
        round.upload += round.reply_size
        if round.ask:
            round.download += wire.size_of(round.ask.tensors)
        elif members := round.exchange.members:
            round.download += sum(map(len, self.calls(range(members[0], members[0] + 1))))

    def receive(self, data: bytes, held: range) -> None:
        """`held` are the clients that the sender may speak for. A reply that is dropped changes nothing."""
        if fault := self._take(self._round, data, held) if self._round else "stale":
            self.dropped[fault] += 1

    def _take(self, round: _Round, data: bytes, held: range) -> str | None:
        exchange = round.exchange
        if len(data) > round.reply_size + _SLACK:
            return "oversized"
        try:
            reply = wire.decode(data, self.replica.device)
            if (reply.kind, reply.round, reply.phase) != (
                wire.REPLIES[exchange.topic],
                round.number,
                exchange.phase,
            ):
                return "stale"
            if reply.tag != round.tag:
                return "wrong_hash"
            if reply.client not in held or reply.client not in exchange.awaited:
                return "duplicate" if reply.client in exchange.heard else "unasked"
            if fault := exchange.add(reply.client, reply.tensors):
                return fault
        except (FedsketchError, RuntimeError) as error:
            if is_device_fault(error):  # no reply is to blame, and the total may be half changed
                raise
            return "malformed"
        exchange.awaited.remove(reply.client)
        exchange.heard.add(reply.client)
        return None

    def receive_memory(self, data: bytes, held: range) -> None:
        """What a method keeps for a client. It goes back to its owner when the run resumes."""
        try:
            if len(data) > MOST_MEMORY * self.replica.weights.nbytes + _SLACK:
                raise FedsketchError("a memory is too large")
            if (message := wire.decode(data)).client not in held:
                raise FedsketchError("a memory is another node's")
            self.memories[message.client] = message.tensors
        except FedsketchError:
            self.dropped["malformed"] += 1

    def close_exchange(self, reached: int) -> Outcome | None:
        """None if the round needs another. `reached` counts the clients of the nodes that replied, members or not."""
        round = self._round
        assert round is not None
        self._log_projections(round.exchange.excess)
        self.missed = set(round.exchange.awaited)
        try:
            round.exchange, round.ask = round.steps.send(reached), None
            self._meter(round)
            return None
        except Abandoned as reason:
            self.replica.round += round.number == self.replica.round < self.setup.plan.rounds
            outcome = Outcome(abandoned=str(reason))
        except StopIteration as end:
            outcome = end.value
            self.catch_up.keep(outcome.update)
            is_stage, size = round.number >= self.setup.plan.rounds, len(outcome.update)
            round.download += size if is_stage else self.catch_up.mean_download([round.number], size)
        self._round = None
        return replace(outcome, upload=round.upload, download=round.download)

    def _log_projections(self, excess: dict[int, float]) -> None:
        for client, times in excess.items():
            if client not in self.projected and len(self.projected) < _MOST_NAMED:
                logging.getLogger(__name__).warning(
                    "in round %d client %d sent %.3g times the largest norm that an honest client would, and was "
                    "scaled down to it. It is faulty%s",
                    self.replica.round + 1,
                    client,
                    times,
                    ", or there are far more examples than were declared" * self.setup.plan.protected.within_client,
                )
            self.projected[client] += 1

    def export(self) -> Tensors:
        """Between rounds. All of it comes after the noise."""
        steering = {name: x for controller in self.controllers for name, x in controller.export().items()}
        parts = {"replica": self.replica.export(), "method": self._state, "steering": steering}
        tensors = {key: x for part, state in parts.items() for key, x in wire.prefixed(part, state).items()}
        return tensors | wire.numbered("memory", self.memories)

    def restore(self, tensors: Tensors) -> None:
        self.replica.restore(wire.under("replica", tensors))
        for controller in self.controllers:
            controller.restore(wire.under("steering", tensors))
        self._state = wire.under("method", tensors, self.replica.device)
        self.memories = wire.by_number(wire.under("memory", tensors))
        self.catch_up = self._new_catch_up()
