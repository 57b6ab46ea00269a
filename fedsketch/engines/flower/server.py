"""The server's half of the Flower app."""

import time

from flwr.app import Context, Message, MessageType
from flwr.serverapp import Grid

from fedsketch.engines.driver import drive, prepare
from fedsketch.engines.flower.records import unwrap, wrap
from fedsketch.errors import FedsketchError
from fedsketch.protocol.settings import parse

_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 120  # how long to wait for more nodes once all known ones have answered


class _Exchange:
    def __init__(self, grid: Grid, clients: int) -> None:
        self._grid, self._clients = grid, clients
        self._nodes: list[int] = []  # those that hold clients

    def __call__(self, message: bytes) -> list[bytes]:
        if not self._nodes:
            return self._start(message)
        return [upload for uploads in self._ask(self._nodes, message).values() for upload in uploads]

    def _start(self, message: bytes) -> list[bytes]:
        """Nodes may still be joining, so each is asked as it appears, until every client has answered."""
        asked: set[int] = set()
        uploads: list[bytes] = []
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(uploads) < self._clients:
            if new := sorted(set(self._grid.get_node_ids()) - asked):
                asked.update(new)
                for node, answer in self._ask(new, message).items():
                    uploads += answer
                    self._nodes += [node] if answer else []
                deadline = time.monotonic() + _PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                raise FedsketchError(f"the {len(asked)} nodes hold only {len(uploads)} of {self._clients} clients")
            time.sleep(_POLL_SECONDS)
        return uploads

    def _ask(self, nodes: list[int], message: bytes) -> dict[int, list[bytes]]:
        waiting = set(self._grid.push_messages([Message(wrap([message]), n, MessageType.TRAIN) for n in nodes]))
        answers = {}
        while waiting:
            time.sleep(_POLL_SECONDS)
            for reply in self._grid.pull_messages(set(waiting)):
                if reply.has_error():
                    raise FedsketchError(f"node {reply.metadata.src_node_id} failed: {reply.error.reason}")
                waiting.discard(reply.metadata.reply_to_message_id)
                answers[reply.metadata.src_node_id] = unwrap(reply.content)
        return answers


def serve(grid: Grid, context: Context) -> None:
    """Trains with the settings in the run config, where an empty string stands for the default."""
    settings = parse({key: value for key, value in context.run_config.items() if value != ""})
    drive(prepare(settings, "flower"), _Exchange(grid, settings.clients))
