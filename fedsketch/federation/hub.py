"""The server's view of its nodes: who is there, who is behind, who is late, and how long to wait."""

import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.bench import Bench
from fedsketch.federation.colluders import count_colluders
from fedsketch.federation.round import Outcome
from fedsketch.federation.server import Server
from fedsketch.federation.wire import Kind, Message
from fedsketch.methods import WorkerMethod

_LOG = logging.getLogger(__name__)
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 0.05
_MOST_ERRORS = 3  # in a row, from a node that has never said hello
LARGEST_HELLO = 2**17  # with the keys of a node that simulates all the members of a secure sum


@dataclass(frozen=True)
class Done:
    """A node has sent all its replies to a letter, or has failed."""

    error: str | None = None


class Link(ABC):
    """All that an engine provides. A letter is a list of messages, and a node gets one letter at a time."""

    @abstractmethod
    def nodes(self) -> Iterable[int]:
        """Those that can be reached now."""

    @abstractmethod
    def send(self, node: int, letter: list[bytes]) -> None: ...

    @abstractmethod
    def poll(self) -> Iterable[tuple[int, bytes | Done]]:
        """What has arrived, without waiting."""

    def nap(self, seconds: float) -> None:
        """Waits about so long. A link that can tell when something arrives may wait for that instead."""
        time.sleep(seconds)

    def name_of(self, node: int) -> str:
        return f"node {node}"


def wait_until(
    ready: Callable[[], object], seconds: float = float("inf"), nap: Callable[[float], None] | None = None
) -> bool:
    """Naps for a twentieth of the time waited so far, so a long wait costs no CPU and a short one no delay."""
    began = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - began) > seconds:
            return False
        (nap or time.sleep)(min(max(_SHORTEST_NAP, waited / 20), _LONGEST_NAP))
    return True


@dataclass
class _Node:
    held: range | None = None
    real: bool | None = None  # as its hello says; None if that is silent on it
    version: int | None = None  # the updates that it has been sent; None if it needs the weights
    keys: dict[int, bytes] = field(default_factory=dict)  # its clients', for the signed secure sum
    has_first: bool = True  # until it says that the first weights that it builds are not the run's
    busy: bool = False
    errors: int = 0
    refusal: str | None = None  # once set, it takes no more part


class Hub:
    def __init__(self, server: Server, link: Link, timeout: float = 600) -> None:
        self._server, self._link, self._plan = server, link, server.setup.plan
        self._timeout = timeout
        self._nodes: dict[int, _Node] = {}
        self._online: set[int] = set()
        self._saving = False
        self._bench = Bench(self._plan.min_clients(self._plan.clients))
        self.kernels = {server.replica.kernels}  # all that the server and the nodes use
        self.seconds = {"clients": 0.0, "server": 0.0}  # of the latest round

    def wait_for_quorum(self, everyone: bool = False, seconds: float | None = None) -> None:
        """Waits for a quorum of the clients, or for all that may still come. No round is spent on waiting."""
        clients, quorum = self._plan.clients, self._plan.min_clients(self._plan.clients)

        def enough() -> bool:
            self._take_replies()
            self._online = set(self._link.nodes())
            for id in self._online:
                node = self._nodes.setdefault(id, _Node())
                if node.held is None and node.refusal is None and not node.busy:
                    self._send(id, [])
            self._take_replies()
            ready = self._ready()
            gone = {node.held for node in self._nodes.values() if node.refusal is not None}
            left = clients - sum(len(held) for held in gone - set(ready) if held)
            hopeless = left < quorum or (None in gone and all(n.refusal is not None for n in self._nodes.values()))
            return hopeless or sum(map(len, ready)) >= (left if everyone else quorum)

        seconds = seconds or self._timeout
        wait_until(enough, seconds, self._link.nap)
        if (present := sum(map(len, self._ready()))) < quorum:
            reasons = sorted({node.refusal for node in self._nodes.values() if node.refusal})
            why = f"a node says: {reasons[0]}" if reasons else f"the others did not answer in {seconds:g} s"
            raise FedsketchError(f"{present} of {clients} clients are there, and the quorum is {quorum}; {why}")
        held, first = next(iter(self._ready().items()))
        count_colluders(self._server, held.step, self._nodes[first].real)

    def play_round(self, stage: int | None = None) -> Outcome | None:
        """Plays the next round of training, or a stage. None if the plan passes over the round."""
        server, began = self._server, time.perf_counter()
        nodes = list(self._ready().values())
        server.keys = self._bench.next_cohort({c: key for id in nodes for c, key in self._nodes[id].keys.items()})
        if not (server.open_round() if stage is None else server.open_stage(stage)):
            return None
        outcome, waited = None, 0.0
        while outcome is None:
            asked = time.perf_counter()
            nodes = self._exchange(nodes, server.calls, repair=server.is_asking, spares=server.spares)
            waited += time.perf_counter() - asked
            server.memories.clear()
            outcome = server.close_exchange(sum(len(self._nodes[id].held or ()) for id in nodes))
        self._bench.note_failures(server.missed & server.keys.keys())
        self.seconds = {"clients": waited, "server": time.perf_counter() - began - waited}
        return outcome

    def collect_memories(self) -> None:
        if isinstance(self._server.replica.method, WorkerMethod):
            self._saving = True
            self._exchange(self._ready().values(), lambda _: [Message(Kind.SAVE, 0, {}).encode()])

    def share_model(self) -> None:
        self._exchange(self._ready().values(), lambda _: [])

    def _ready(self) -> dict[range, int]:
        """If two nodes claim the same clients, the later one stands by."""
        nodes = reversed([(id, node) for id, node in self._nodes.items() if id in self._online])
        return {node.held: id for id, node in nodes if node.held and node.refusal is None and not node.busy}

    def _send(self, id: int, calls: list[bytes]) -> None:
        """With whatever brings the node up to date."""
        server, node = self._server, self._nodes[id]
        letter = None if node.version is None else server.updates_since(node.version)
        letter = [server.start(node.has_first)] if letter is None else letter
        if node.held and not self._saving:
            memories = ((client, memory) for client, memory in server.memories.items() if client in node.held)
            letter += [Message(Kind.MEMORY, 0, memory, client).encode() for client, memory in memories]
        node.version, node.busy = server.replica.version, True
        self._link.send(id, letter + calls)

    def _exchange(
        self,
        ids: Iterable[int],
        calls: Callable[[range], list[bytes]],
        repair: bool = False,
        spares: Callable[[range], bool] = lambda held: False,
    ) -> list[int]:
        """Returns the nodes that replied in time. With `repair`, one that has lost the model is sent it, once.

        One that is spared must still answer an empty letter, so that the quorum does not depend on a secret cohort.
        """
        nodes = {id: self._nodes[id] for id in ids}
        repairable = set(nodes) if repair else set()
        for id, node in nodes.items():
            if node.version is not None and spares(node.held or range(0)):
                node.busy = True
                self._link.send(id, [])
            else:
                self._send(id, calls(node.held or range(0)))

        def all_in() -> bool:
            self._take_replies()
            for id in [id for id in repairable if not nodes[id].busy]:
                repairable.remove(id)
                if nodes[id].version is None and not nodes[id].errors and nodes[id].refusal is None:
                    self._server.dropped["repaired"] += 1
                    self._send(id, calls(nodes[id].held or range(0)))
            return not any(node.busy for node in nodes.values())

        if not wait_until(all_in, self._timeout, self._link.nap):
            _LOG.warning("%d node(s) did not answer in %g s", sum(n.busy for n in nodes.values()), self._timeout)
        return [id for id, node in nodes.items() if not node.busy and node.version is not None and node.refusal is None]

    def _take_replies(self) -> None:
        for id, reply in self._link.poll():
            node = self._nodes[id]
            if isinstance(reply, Done):
                self._done(id, node, reply.error)
            elif wire.kind_of(reply) == Kind.HELLO and len(reply) <= LARGEST_HELLO:
                self._hello(id, node, reply)
            elif wire.kind_of(reply) == Kind.LOST:
                node.version = None
            elif wire.kind_of(reply) == Kind.MEMORY and self._saving:
                self._server.receive_memory(reply, node.held or range(0))
            else:
                self._server.receive(reply, node.held or range(0))

    def _done(self, id: int, node: _Node, error: str | None) -> None:
        if error is None and node.held is None:
            error = "it did not say which clients it holds"
        node.busy, node.errors = False, 0 if error is None else node.errors + 1
        if error is not None:
            _LOG.warning("%s failed: %s", self._link.name_of(id), printable(error))
            node.version = None
            if node.held is None and node.errors >= _MOST_ERRORS:
                node.refusal = printable(error)

    def _hello(self, id: int, node: _Node, data: bytes) -> None:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            tensors = wire.decode(data).tensors
            kernels, refusal = (wire.unpack_bytes(tensors[name]).decode() for name in ("kernels", "refusal"))
            first, step = tensors["held"].tolist()
            real = bool(tensors["real"].tolist()[0]) if "real" in tensors else None
            others = [
                (other.held.step, other.real) for other in self._nodes.values() if other.held and other.refusal is None
            ]
            if not 0 <= first < step or any(count != step for count, _ in others):
                refusal = refusal or f"it is number {first} of {step} nodes, which does not fit the others"
            else:
                node.held, node.real = range(first, self._plan.clients, step), real
                if self._plan.mechanism.counts_colluders and any(standing != real for _, standing in others):
                    refusal = (
                        refusal or "real and simulated nodes cannot share the noise, and it differs from the others"
                    )
                try:
                    node.keys = {} if refusal else self._server.signed_keys(tensors, node.held)
                except FedsketchError as fault:
                    refusal = str(fault)
            if "other_weights" in tensors:
                node.has_first, node.version = False, None
            self.kernels |= {kernels} & {"cpu", "cuda", "reference"} if not refusal else set()
            if refusal:
                node.refusal = printable(refusal) or "it gives no reason"
                _LOG.warning("%s takes no part: %s", self._link.name_of(id), node.refusal)
            return
        self._server.dropped["malformed"] += 1


def printable(text: str) -> str:
    """One line of a node's text, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in (text.strip().splitlines() or [""])[-1])[:1000]
