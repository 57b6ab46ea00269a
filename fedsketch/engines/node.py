"""A process that holds clients: node p of n holds clients p, p + n, p + 2n and so on."""

from collections.abc import Callable, Iterable, Iterator

import torch

from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.clients import LOST, Clients, hello
from fedsketch.federation.replica import pick_device
from fedsketch.federation.setup import Setup
from fedsketch.federation.tables import redact_errors
from fedsketch.federation.wire import Kind, Message
from fedsketch.problem.task import Task
from fedsketch.settings import Settings
from fedsketch.tasks import schemas
from fedsketch.tasks.registry import WITH_SCHEMA, load_task, without_clients

TaskMaker = Callable[[Settings, dict[str, bytes]], Task]  # from the server's settings and public files


def _require_own_choices(asked: Settings, own: Settings) -> None:
    """The task says what an example is, and so what a ledger protects. It may also be code, and a model a folder."""
    names_task = "task" in own.model_fields_set
    if own.data_dir and not names_task:
        raise FedsketchError("a node with a data-dir must name its task")
    fixed = {
        "task": names_task or ":" in asked.task,
        "clients": own.clients is not None,
        "partition": ":" in asked.partition,
        # Such windows protect a passage far less, and a ledger would charge the same for them.
        "windows": own.windows is not None or (own.ledger and (asked.windows, asked.unit) == ("fixed", "example")),
        "model": own.model is not None or "/" in (asked.model or ""),
    }
    for name in filter(fixed.get, fixed):
        if (value := getattr(asked, name)) != getattr(own, name):
            raise FedsketchError(f"the server asks for {name} {value}, which this node's own settings do not name")
    if asked.data_dir and not own.data_dir:
        raise FedsketchError("the server names a data-dir, but a node reads only the one in its own settings")


def _require_own_schema(asked: Settings, own: Settings, files: dict[str, bytes]) -> None:
    """Data that does not fit a schema makes the node fail, so a server that chose it could ask about rows for free."""
    if own.schema_file is None:
        raise FedsketchError(f"a node with task {asked.task} must name the schema that its operator accepts")
    chosen = {name: getattr(own, name) for name in ("schema_file", "label", "client_column")}
    with redact_errors("reading the node's schema"):
        if own.schema_file.suffix.lower() != ".toml":
            schemas.require_apart(own.schema_file, own.data_dir)
        accepted = load_task(without_clients(asked).model_copy(update={"test_data": None, **chosen})).files
    if accepted != files:
        raise FedsketchError("the server's schema or label differs from the one in this node's own settings")


def local_settings(asked: Settings, own: Settings, trusting: bool = False) -> Settings:
    """The server's settings, but for what is the operator's to say: which code and files, and whose each row is."""
    if not trusting:
        _require_own_choices(asked, own)
    if own.data_dir is None:
        return asked
    # A task may compare `examples` with its own count, and a server that chose it could ask for the count for free.
    examples = asked.examples if trusting else own.examples
    return asked.model_copy(update={"data_dir": own.data_dir, "client_column": own.client_column, "examples": examples})


class Node:
    def __init__(
        self,
        index: int,
        count: int,
        own: Settings,
        task: Task | TaskMaker | None = None,
        local_rank: int = 0,
        trusting: bool = False,
        simulated: bool = False,
    ) -> None:
        """`own` holds the operator's settings. With a `task`, the server's settings do not choose one.

        A `trusting` node was started by whoever started the server, so that may choose its files and code.
        `simulated` nodes keep no secrets from each other, so each of their clients stands for a party of its own.
        """
        self._place, self._own, self._task, self._local_rank = (index, count), own, task, local_rank
        self._trusting, self._simulated = trusting, simulated
        self.clients: Clients | None = None
        self.introduction = b""  # the server's start, less the weights

    def _task_for(self, asked: Settings, files: dict[str, bytes]) -> Task:
        if self._own.data_dir and not (self._own.ledger or self._trusting):
            raise FedsketchError("a node with a data-dir of its own needs a ledger: make one with fedsketch ledger")
        if self._task:
            return self._task if isinstance(self._task, Task) else self._task(asked, files)
        settings = local_settings(asked, self._own, self._trusting)
        settings = settings.model_copy(update={"ledger": None if self._trusting else self._own.ledger})
        if asked.task in WITH_SCHEMA and not self._trusting:
            _require_own_schema(asked, self._own, files)
        with redact_errors(f"loading the task on node {self._place[0]}"):
            # Left to the server's count, two nodes could each take a folder of all the clients for their own.
            return load_task(settings, files, self._place, self._trusting or self._own.clients is not None)

    def join(self, start: Message) -> Clients:
        index, count = self._place
        setup = Setup.from_start(start).among(None if self._simulated else count)
        files = {name: wire.unpack_bytes(x) for name, x in wire.under("file", start.tensors).items()}
        task = self._task_for(setup.settings, files)
        device = pick_device(
            (self._own if "device" in self._own.model_fields_set else setup.settings).device, self._local_rank
        )
        self.clients = Clients(
            setup,
            task,
            range(index, setup.plan.clients, count),
            device,
            self._own.ledger,
            self._trusting,
            self._own.microbatch,
        )
        rest = {name: x for name, x in start.tensors.items() if not name.startswith("replica.")}
        self.introduction = Message(Kind.START, 0, rest).encode()
        return self.clients

    def _with_standing(self, reply: bytes) -> bytes:
        """A hello also says whether the node is real, and so what its shares of the noise are sized for."""
        if wire.kind_of(reply) != Kind.HELLO:
            return reply
        return Message(
            Kind.HELLO, 0, wire.decode(reply).tensors | {"real": torch.tensor([not self._simulated])}
        ).encode()

    def answer(self, letter: Iterable[bytes]) -> Iterator[bytes]:
        """A node that cannot or will not go on says why, in words that do not depend on its examples."""
        try:
            for data in letter:
                if self.clients is None and wire.kind_of(data) != Kind.START:
                    yield LOST
                    return
                yield from map(self._with_standing, (self.clients or self.join(wire.decode(data))).handle(data))
        except FedsketchError as refusal:
            yield hello(range(self._place[0], 0, self._place[1]), refusal=str(refusal))
