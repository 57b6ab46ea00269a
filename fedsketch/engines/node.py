"""A process that holds clients: node p of n holds clients p, p + n, p + 2n and so on."""

from collections.abc import Iterable, Iterator

from fedsketch.errors import FedsketchError
from fedsketch.protocol import wire
from fedsketch.protocol.client import LOST, Clients, hello
from fedsketch.protocol.replica import pick_device
from fedsketch.protocol.settings import Settings
from fedsketch.protocol.setup import Setup
from fedsketch.protocol.tables import discreetly
from fedsketch.protocol.task import Task
from fedsketch.protocol.wire import Kind, Message
from fedsketch.tasks import load_task


def local_settings(asked: Settings, own: Settings) -> Settings:
    """The server's settings, but for what is the operator's to say: where the data is, and whose each row is."""
    if (
        (own.data_dir or own.ledger)
        and own.task != asked.task
        and (":" in asked.task or "task" in own.model_fields_set)
    ):
        raise FedsketchError(f"the server asks for task {asked.task}, which this node's own settings do not name")
    if own.data_dir is None:
        return asked
    return asked.model_copy(update={"data_dir": own.data_dir, "client_column": own.client_column})


class Node:
    def __init__(self, index: int, count: int, own: Settings, task: Task | None = None, local_rank: int = 0) -> None:
        """`own` holds the operator's settings. With a `task`, the server's settings do not choose one."""
        self._place, self._own, self._task, self._local_rank = (index, count), own, task, local_rank
        self.clients: Clients | None = None
        self.introduction = b""  # the server's start, less the weights

    def join(self, start: Message) -> Clients:
        index, count = self._place
        setup = Setup.from_start(start)
        settings = setup.settings if self._task else local_settings(setup.settings, self._own)
        files = {name: wire.unpack_bytes(x) for name, x in wire.under("file", start.tensors).items()}
        with discreetly(f"loading the task on node {index}"):
            task = self._task or load_task(settings, files, self._place)
        device = pick_device(
            (self._own if "device" in self._own.model_fields_set else settings).device, self._local_rank
        )
        self.clients = Clients(setup, task, range(index, setup.plan.clients, count), device, self._own.ledger)
        rest = {name: x for name, x in start.tensors.items() if not name.startswith("replica.")}
        self.introduction = Message(Kind.START, 0, rest).encode()
        return self.clients

    def answer(self, letter: Iterable[bytes]) -> Iterator[bytes]:
        """A node that cannot or will not go on says why, in words that do not depend on its examples."""
        try:
            for data in letter:
                if self.clients is None and wire.kind_of(data) != Kind.START:
                    yield LOST
                    return
                yield from (self.clients or self.join(wire.decode(data))).handle(data)
        except FedsketchError as refusal:
            yield hello(range(self._place[0], 0, self._place[1]), refusal=str(refusal))
