"""The hub's link over Flower's Grid. Every letter ends in `Done`, whatever becomes of its node."""

import secrets
import time
from collections.abc import Iterator

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedsketch.engines.flower.records import unwrap, wrap
from fedsketch.errors import FedsketchError
from fedsketch.federation.hub import Done, Link

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # between requests to the SuperLink
_LIFETIME, _SHORTEST_LIFE = 4, 600.0  # of a letter: in time-outs, and in seconds


class GridLink(Link):
    def __init__(self, grid: Grid, timeout: float) -> None:
        self._grid, self._training = grid, secrets.token_hex(8)
        # A node that restarts unnoticed never answers the letter that it had taken. It is free again when that expires.
        self._ttl = max(_LIFETIME * timeout, _SHORTEST_LIFE)
        self._outbox: list[Message] = []
        self._waiting: dict[str, int] = {}  # the node of each message that has no reply yet
        self._pushed = self._pull_due = 0.0

    def nodes(self) -> list[int]:
        time.sleep(_SHORTEST_PAUSE)
        return list(self._grid.get_node_ids())

    def send(self, node: int, letter: list[bytes]) -> None:
        self._outbox.append(Message(wrap(self._training, letter), node, MessageType.TRAIN, ttl=self._ttl))

    def poll(self) -> Iterator[tuple[int, bytes | Done]]:
        yield from self._push()
        if self._waiting and time.monotonic() >= self._pull_due:
            yield from self._pull()
            now = time.monotonic()
            self._pull_due = now + min(max(_SHORTEST_PAUSE, (now - self._pushed) / 20), _LONGEST_PAUSE)

    def _push(self) -> Iterator[tuple[int, Done]]:
        """Flower gives an empty id for a message that it did not store, and no ids at all if they were too large."""
        outbox, self._outbox = self._outbox, []
        if not outbox:
            return
        ids = list(self._grid.push_messages(outbox))
        self._pushed = self._pull_due = time.monotonic()
        for id, message in zip(ids if len(ids) == len(outbox) else [""] * len(outbox), outbox, strict=True):
            if id:
                self._waiting[id] = message.metadata.dst_node_id
            else:
                yield message.metadata.dst_node_id, Done("the SuperLink did not take its message")

    def _pull(self) -> Iterator[tuple[int, bytes | Done]]:
        """Flower itself replies with an error for a node that went offline, and for a letter that expired."""
        for reply in self._grid.pull_messages(set(self._waiting)):
            node = self._waiting.pop(reply.metadata.reply_to_message_id, None)
            if node is None:
                continue
            if reply.has_error():
                yield node, Done(reply.error.reason or "no reason was given")
                continue
            try:
                _, messages = unwrap(reply.content)
            except FedsketchError as error:
                yield node, Done(str(error))
                continue
            yield from ((node, data) for data in messages)
            yield node, Done()
