"""Builds a node's clients from the server's start, as far as the node's own operator allows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from fedsketch.config import planning
from fedsketch.config.builder import build
from fedsketch.config.devices import pick_device
from fedsketch.config.plugins import Objects, choose
from fedsketch.errors import FedsketchError
from fedsketch.federation import roster, wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.worker import Operator
from fedsketch.privacy.redaction import redact_errors
from fedsketch.privacy.secure_sum.signed import Keyring
from fedsketch.problem.task import Task
from fedsketch.settings import BUILT_IN, OF_COLUMNS, Settings, flag_name, names_in
from fedsketch.tasks import schemas
from fedsketch.tasks.registry import WITH_SCHEMA, load_task, without_clients
from fedsketch.tasks.request import Request

TaskMaker = Callable[[Settings, dict[str, bytes]], Task]  # from the server's settings and public files


def _not_named(setting: str, value: object) -> FedsketchError:
    return FedsketchError(f"the server asks for {setting} {value}, which this node's own settings do not name")


def _require_own_choices(asked: Settings, own: Settings) -> None:
    """The task says what an example is, and so what a ledger protects. It may also be code, and a model a folder."""
    names_task = "task" in own.model_fields_set
    if own.data_dir and not names_task:
        raise FedsketchError("a node with a data-dir must name its task")
    fixed = {
        "task": names_task or ":" in asked.task,
        "clients": own.clients is not None,
        "person_column": True,  # a row without an id makes the node fail
        "text_column": True,  # a model may learn such a column by heart
        "prompt_column": True,
        "context": True,  # it sizes every row, so the one at which memory runs out would give their number
        "partition": ":" in asked.partition,
        # Such windows protect a passage far less, and a ledger would charge the same for them.
        "windows": own.windows is not None or (own.ledger and asked.windows == "fixed" and asked.unit != "client"),
        "model": own.model is not None or "/" in (asked.model or ""),
    }
    for name in filter(fixed.get, fixed):
        if (value := getattr(asked, name)) != getattr(own, name):
            raise _not_named(flag_name(name), value)
    if asked.data_dir and not own.data_dir:
        raise FedsketchError("the server names a data-dir, but a node reads only the one in its own settings")


def _require_own_labels(own: Settings, files: dict[str, bytes]) -> None:
    """Without a schema no input is refused, but a row whose label is not among the classes still is."""
    from fedsketch.tasks.tables.header import Header, allows  # which loads the table library

    header = schemas.stored(Request(own, files, None), Header, schemas.HEADER)
    if (
        schemas.FILE in files
        or not header
        or (header.label, header.classes or []) != (own.label or "", names_in(own.classes))
    ):
        raise FedsketchError("the server's label or classes differ from those in this node's own settings")
    if not allows(own, header.inputs):
        raise FedsketchError("the server asks for a column that this node's own settings leave out")


def require_own_schema(asked: Settings, own: Settings, files: dict[str, bytes]) -> None:
    """Data that does not fit a schema makes the node fail, so a server that chose it could ask about rows for free."""
    if schemas.HEADER in files:
        return _require_own_labels(own, files)
    if own.schema_file is None:
        raise FedsketchError(f"a node with task {asked.task} must name the schema that its operator accepts")
    names = ("schema_file", "label", "client_column", "person_column", "encoding", *OF_COLUMNS)
    chosen = {name: getattr(own, name) for name in names}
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
    files = {name: getattr(own, name) for name in ("data_dir", "client_column", "encoding")}
    return asked.model_copy(update={**files, "examples": examples})


@dataclass(frozen=True)
class NodeConfig:
    """All that a node's operator has chosen. Node p of n holds clients p, p + n, p + 2n and so on."""

    index: int
    count: int
    own: Settings
    task: Task | TaskMaker | None = None  # if there is one, the server's settings do not choose it
    local_rank: int = 0
    trusting: bool = False  # whoever started the server started this node, so the server may choose its files and code
    simulated: bool = False  # nodes keep no secrets from each other, so each client stands for a party of its own
    objects: Objects = field(default_factory=dict)
    server: str = ""  # its name, where the link authenticates it

    def clients_for(self, start: wire.Message) -> Clients:
        own, text = self.own, wire.unpack_bytes(start.tensors["setup"]).decode()
        asked, plan = planning.from_json(text)
        for name, built_in in BUILT_IN.items():
            if not self.trusting and (value := getattr(asked, name)) not in (*built_in, getattr(own, name)):
                raise _not_named(name, value)
        setup = build(asked, plan, choose(asked, self.objects), text).among(None if self.simulated else self.count)
        task = self._task_for(asked, wire.files_in(start))
        device = self._device_for(asked)
        held = range(self.index, plan.clients, self.count)
        keyring = self._keyring(plan.clients) if plan.mechanism.needs_keys and not self.simulated else None
        operator = Operator(own.ledger, self.trusting, own.microbatch, keyring=keyring, server=self.server)
        return Clients(setup, task, held, device, operator)

    def _device_for(self, asked: Settings) -> torch.device:
        return pick_device((self.own if "device" in self.own.model_fields_set else asked).device, self.local_rank)

    def _keyring(self, clients: int) -> Keyring:
        if not (self.own.site and self.own.roster):
            raise FedsketchError("for the signed secure sum a node needs its own site and roster: see fedsketch init")
        with redact_errors("reading the node's keys"):
            keyring = roster.read(roster.Roster, self.own.roster).keyring(roster.Identity(self.own.site))
        if not (clients == self.count == len(keyring.public) and self.index in keyring.private):
            raise FedsketchError(
                f"each of the roster's {len(keyring.public)} sites must be one node with one client, and this one "
                f"number {next(iter(keyring.private))}"
            )
        return keyring

    def _task_for(self, asked: Settings, files: dict[str, bytes]) -> Task:
        own, trusting = self.own, self.trusting
        if own.data_dir and not (own.ledger or trusting):
            raise FedsketchError("a node with a data-dir of its own needs a ledger: make one with fedsketch ledger")
        if self.task:
            if isinstance(self.task, Task):
                return self.task
            task = self.task(asked, files)
            return replace(task, files={**task.files, **files})  # they may decide which rows are held out
        settings = local_settings(asked, own, trusting).model_copy(update={"ledger": None if trusting else own.ledger})
        if asked.task in WITH_SCHEMA and not trusting:
            require_own_schema(asked, own, files)
        with redact_errors(f"loading the task on node {self.index}"):
            # Left to the server's count, two nodes could each take a folder of all the clients for their own.
            place, may_hold_all = (self.index, self.count), trusting or own.clients is not None
            return load_task(settings, files, place, may_hold_all, device=lambda: self._device_for(asked))
