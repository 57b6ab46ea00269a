"""A process that holds clients, and joins whichever run its server starts."""

from collections.abc import Iterable, Iterator

import torch

from fedsketch.config.nodes import NodeConfig
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.clients import LOST, Clients, hello
from fedsketch.federation.wire import Kind, Message


class Node:
    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        self.clients: Clients | None = None
        self.introduction = b""  # the server's start, less the weights

    def join(self, start: Message) -> Clients:
        self.clients = self._config.clients_for(start)
        rest = {name: x for name, x in start.tensors.items() if not name.startswith("replica.")}
        self.introduction = Message(Kind.START, 0, rest).encode()
        return self.clients

    def _with_standing(self, reply: bytes) -> bytes:
        """A hello also says whether the node is real, and so what its shares of the noise are sized for."""
        if wire.kind_of(reply) != Kind.HELLO:
            return reply
        return Message(
            Kind.HELLO, 0, wire.decode(reply).tensors | {"real": torch.tensor([not self._config.simulated])}
        ).encode()

    def handle(self, data: bytes) -> Iterator[bytes]:
        """The replies to one message, of which the first must be a start."""
        return map(self._with_standing, (self.clients or self.join(wire.decode(data))).handle(data))

    def answer(self, letter: Iterable[bytes]) -> Iterator[bytes]:
        """A node that cannot or will not go on says why, in words that do not depend on its examples."""
        try:
            for data in letter:
                if self.clients is None and wire.kind_of(data) != Kind.START:
                    yield LOST
                    return
                yield from self.handle(data)
        except FedsketchError as refusal:
            yield hello(range(self._config.index, 0, self._config.count), refusal=str(refusal))
