"""The server's half of the Flower app."""

import time
from collections.abc import Iterator

from flwr.app import Context, Message, MessageType
from flwr.serverapp import Grid

from fedsketch.engines.driver import drive
from fedsketch.engines.flower.records import unwrap, wrap
from fedsketch.engines.hub import Done
from fedsketch.engines.preparation import prepare
from fedsketch.protocol.settings import parse

_POLL_SECONDS = 0.02


class GridLink:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._outbox: list[Message] = []
        self._waiting: dict[str, int] = {}  # the node of each message that has no reply yet

    def nodes(self) -> list[int]:
        return list(self._grid.get_node_ids())

    def send(self, node: int, letter: list[bytes]) -> None:
        self._outbox.append(Message(wrap(letter), node, MessageType.TRAIN))

    def poll(self) -> Iterator[tuple[int, bytes | Done]]:
        outbox, self._outbox = self._outbox, []
        if outbox:
            ids = self._grid.push_messages(outbox)
            self._waiting |= {id: message.metadata.dst_node_id for id, message in zip(ids, outbox, strict=True)}
        if not self._waiting:
            return
        time.sleep(_POLL_SECONDS)
        for reply in self._grid.pull_messages(set(self._waiting)):
            node = self._waiting.pop(reply.metadata.reply_to_message_id)
            if not reply.has_error():
                yield from ((node, data) for data in unwrap(reply.content))
            yield node, Done(reply.error.reason or "no reason was given" if reply.has_error() else None)


def serve(grid: Grid, context: Context) -> None:
    """Trains with the settings in the run config, where an empty string stands for the default."""
    settings = parse({key: value for key, value in context.run_config.items() if value != ""})
    drive(prepare(settings, "flower"), GridLink(grid))
