"""Builds a site's node for a run that its policy has accepted, from its own data and code."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedsketch.config import policy
from fedsketch.config.devices import pick_device
from fedsketch.config.nodes import NodeConfig, require_own_schema
from fedsketch.errors import FedsketchError
from fedsketch.federation import roster
from fedsketch.privacy.ledger import Ledger
from fedsketch.privacy.redaction import redact_errors
from fedsketch.problem.task import Task
from fedsketch.settings import BUILT_IN, OWN_FILES, Settings, parse
from fedsketch.tasks import fashion_mnist, idx, mnist, schemas, text
from fedsketch.tasks.folders import key
from fedsketch.tasks.limits import require_room
from fedsketch.tasks.pretrained import hub
from fedsketch.tasks.registry import BUILT_IN as PUBLIC_TASKS
from fedsketch.tasks.registry import WITH_SCHEMA, load_task
from fedsketch.tasks.request import Request

_CHECKSUMS = {"mnist": mnist.SHA256, "fashion-mnist": fashion_mnist.SHA256}
_BYTES_IN_A_TOKEN = 16  # with its mask, or its target


@dataclass(frozen=True)
class SiteFolder:
    """What `fedsketch init site` has made."""

    path: Path
    identity: roster.Identity
    policy: policy.Site
    ledger: Ledger

    @classmethod
    def open(cls, path: Path) -> "SiteFolder":
        if not (path / policy.FILE).exists():
            raise FedsketchError(f"{path} is not a site's folder, as it has no {policy.FILE}: see fedsketch init site")
        own = roster.read(policy.Site, path / policy.FILE)
        return cls(path, roster.Identity(path), own, Ledger(path / policy.LEDGER))

    @property
    def name(self) -> str:
        return self.identity.card.name

    def resolved(self, path: str | None) -> Path | None:
        return None if path is None else self.path / Path(path).expanduser()

    def check_data(self) -> str:
        """Reads all that can be read without a run, and says what it found.

        Whatever could fail for one run and not for another fails here, where no server sees it.
        """
        data = self.resolved(self.policy.data_dir)
        if data is None:
            return "no data-dir, so only tasks that bring their own data"
        if not data.exists():
            raise FedsketchError(f"the data-dir {data} does not exist")
        if not self.policy.columns:
            return f"{data}, with no columns listed, so no task on tables"
        from fedsketch.tasks.tables import raw  # which loads the table library

        columns, person = self.policy.columns, self.policy.person_column
        table = raw.read(
            raw.read_sheets(data, [*columns, *filter(None, [person])], self.policy.encoding), columns, person=person
        )
        if any(map(hub.is_named, self.policy.models)):  # or the context at which it fails would give a count of rows
            size = len(table.numbers) * self.policy.context * _BYTES_IN_A_TOKEN
            require_room(size, f"{len(table.numbers):,} texts", f"lower context in {policy.FILE}")
        people = "" if table.persons is None else f" of {len(table.persons.unique()):,} people"
        return f"{len(table.numbers):,} rows{people}, with {len(columns)} columns"

    def node(self, members: roster.Roster, roster_file: Path, asked: Settings) -> NodeConfig:
        """For a run that `Site.require_accepted` has passed, so the plug-ins that it names are the operator's own."""
        own = {"ledger": self.ledger.path, "site": self.path, "roster": roster_file, "device": self.policy.device}
        own |= {name: getattr(asked, name) for name in BUILT_IN}
        index, count = members.place_of(self.identity), len(members.sites)
        settings, task = parse(own | {"microbatch": self.policy.microbatch}), partial(self._task, index, count)
        return NodeConfig(index, count, settings, task, server=members.server.name)

    def _task(self, index: int, count: int, asked: Settings, files: dict[str, bytes]) -> Task:
        if asked.clients != count:  # or one site's data would be several clients', or nobody's
            raise FedsketchError(f"the run has {asked.clients} clients, and the roster {count} sites")
        own, data = self.policy, self.resolved(self.policy.data_dir)
        if asked.task in PUBLIC_TASKS and not (data and idx.is_copy(data, _CHECKSUMS.get(asked.task, {}))):
            data = None  # these tasks deal their examples out to the sites, which no guarantee covers
        if asked.task == "text" and data and data.is_file() and data.suffix.lower() not in text.SUFFIXES:
            raise FedsketchError("this site's file is no text")
        local = {
            "data_dir": data,
            "encoding": own.encoding if asked.task in ("csv", "text") else None,
            "person_column": own.person_column if (asked.task, asked.unit) == ("csv", "person") else None,
            **dict.fromkeys(("client_column", "examples", "test_data", "schema_file")),
        }
        settings = asked.model_copy(update=local)
        if asked.task in WITH_SCHEMA:
            self._require_own_columns(settings, files)
        if asked.task in OWN_FILES and data is None:
            raise FedsketchError(f"task {asked.task} needs a data-dir, and this site has none")
        with redact_errors("loading the task"):
            task = load_task(settings, files, (index, count), site=self.name, device=lambda: pick_device(own.device))
        if task.files != files:  # they are stored beside the site's own records
            raise FedsketchError("the server's public files are not those of this task")
        return task

    def _require_own_columns(self, asked: Settings, files: dict[str, bytes]) -> None:
        """A server that could name any column, or any schema, could ask about the rows by what makes a site fail."""
        if schemas.FILE in files or schemas.HEADER not in files:
            own = {"schema_file": self.resolved(self.policy.schema_file), "label": None}
            return require_own_schema(asked, asked.model_copy(update=own), files)
        from fedsketch.tasks.tables.header import Header

        header = schemas.stored(Request(asked, files, None), Header, schemas.HEADER)
        assert header
        if key(header.label) != key(asked.label or ""):  # which the ledger's trail names
            raise FedsketchError("the run's settings and its columns name different labels")
        if unknown := [
            name
            for name in filter(None, (header.label, *header.inputs))
            if key(name) not in map(key, self.policy.columns)
        ]:
            raise FedsketchError(f"this site does not offer the column {unknown[0]!r}")
