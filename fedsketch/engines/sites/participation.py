"""A site's part in one run: its decision, its answers, and the results that it keeps."""

import json
import logging
import time
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fedsketch.config import planning
from fedsketch.config.preparation import MAY_CHANGE, outline_of
from fedsketch.config.sites import SiteFolder
from fedsketch.engines.node import Node
from fedsketch.engines.sites import proposal
from fedsketch.errors import FedsketchError
from fedsketch.federation import runs, sessions, wire
from fedsketch.federation.checkpoints import write_whole
from fedsketch.federation.clients import LOST, log_own_scores
from fedsketch.federation.roster import ROSTER, Roster
from fedsketch.federation.wire import Kind, Message
from fedsketch.privacy.accounting import rounded_up
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.stages import BEFORE
from fedsketch.reports import folder, results, summary
from fedsketch.settings import OF_COLUMNS, PATHS, Settings, parse
from fedsketch.tasks import schemas

_LOG = logging.getLogger(__name__)
ACCEPTED, OWN_SCORES = "accepted.json", "own-scores.json"
_OF_HEADER = {"columns": "inputs", "classes": "classes", "categorical": "categorical"}
_LINE_EVERY = 5.0  # seconds between lines of progress


def name_of(start: Message) -> bytes:
    """Two starts with the same name propose the same run."""
    text = wire.unpack_bytes(start.tensors["setup"]).decode()
    return sessions.digest_of_run(text, runs.id_in(start.tensors), wire.files_in(start))


def _as_it_runs(asked: Settings, plan: Plan, files: Mapping[str, bytes]) -> Settings:
    """The settings for a site's records. Where the plan and the public files decide, the server's word is left out."""
    header = tomllib.loads(files.get(schemas.HEADER, b"").decode())
    columns = {name: header.get(key) or None for name, key in _OF_HEADER.items()}
    unused = (*PATHS, *OF_COLUMNS, "epsilon", "noise_multiplier")
    kept = {name: getattr(asked, name) for name in asked.model_fields_set if name not in unused}
    is_as_asked = asked.epsilon is not None and rounded_up(plan.epsilon() or 0) == rounded_up(asked.epsilon)
    noise = {"epsilon": asked.epsilon} if is_as_asked else {"noise_multiplier": plan.noise_multiplier}
    return parse(kept | noise | {name: names for name, names in columns.items() if names})


class Participation:
    """Making one checks the run against the site's policy, and then loads the data and the model."""

    def __init__(self, site: SiteFolder, roster: Roster, start: Message) -> None:
        self.name, self.id, self._site, self._roster = name_of(start), runs.id_in(start.tensors), site, roster
        asked, plan = planning.from_json(wire.unpack_bytes(start.tensors["setup"]))
        if not self.id:
            raise FedsketchError("the run has no id")
        site.policy.require_accepted(asked, plan, site.ledger.terms.delta)
        self.out = site.path / "runs" / self.id
        # The site's own epsilon is that of one plan and one split of its units, so a run keeps all that decides them.
        fixed = json.dumps([plan.as_stored(), asked.model_dump(mode="json", exclude=MAY_CHANGE)], sort_keys=True)
        self._terms = {"format": 1, "terms": sessions.digest_of_run(fixed, self.id, wire.files_in(start)).hex()}
        self._is_accepted = (self.out / ACCEPTED).exists()
        if self._is_accepted and json.loads((self.out / ACCEPTED).read_bytes()) != self._terms:
            raise FedsketchError("this site has taken part in a run with this id and another plan")
        self._node = Node(site.node(roster, site.path / ROSTER, asked))
        self._clients = self._node.join(start)
        outline = outline_of(_as_it_runs(asked, plan, self._clients.task.files), "sites")
        self._outline = replace(outline, sites=tuple(roster.names), not_private=(OWN_SCORES,) * bool(plan.held_out))
        self._clients.on_own_scores = self._keep_own_scores
        self._totals: dict[str, Any] = {"upload": 0.0, "download": 0.0, "played": 0}
        self._began = self._last_line = time.monotonic()
        self.is_finished = False

    def decide(self, asks: Callable[[str], bool]) -> None:
        """Raises unless the operator accepts the run, now or before the site was last started."""
        if self._is_accepted:
            _LOG.info("going on with run %s", self.id)
            return
        clients = self._clients
        inputs = proposal.inputs_of(clients.task.files, self._site.policy.columns, clients.setup.plan.rounds > 0)
        facts = {"Purpose": clients.setup.purpose, **inputs, "Example": clients.task.example}
        if not asks(proposal.describe(self._site, self._roster, self.id, facts, clients.setup.plan, clients.cost)):
            raise FedsketchError("the site's operator has declined the run")
        self.out.mkdir(parents=True, exist_ok=True)
        write_whole(self.out / ACCEPTED, json.dumps(self._terms).encode())
        self._is_accepted = True
        _LOG.info("accepted run %s", self.id)

    def answer(self, data: bytes) -> list[bytes]:
        kind, replica = wire.kind_of(data), self._clients.replica
        if kind == Kind.FINISH:
            return [self._finish(wire.decode(data))]
        if kind != Kind.START and (self.out / folder.SUMMARY).exists():  # whose epsilon must stay true
            raise FedsketchError("this site has stored the run's result, and answers no more of it")
        replies = list(self._node.handle(data))
        if kind != Kind.START:
            self._totals["download"] += len(data)
            self._totals["upload"] += sum(map(len, replies))
            self._totals["played"] += kind == Kind.ASK
        if kind == Kind.UPDATE and time.monotonic() > self._last_line + _LINE_EVERY:
            self._last_line = time.monotonic()
            _LOG.info("round %d of %d", replica.round, replica.setup.plan.rounds)
        return replies

    def _keep_own_scores(self, client: str, scores: dict[str, Any]) -> None:
        log_own_scores(client, scores)
        write_whole(self.out / OWN_SCORES, json.dumps({"format": 1, "private": False, **scores}, indent=2).encode())

    def _finish(self, message: Message) -> bytes:
        """Stores the results. Its epsilon counts all that this site has answered, wherever the server says it ended."""
        clients, replica, plan = self._clients, self._clients.replica, self._clients.setup.plan
        if not clients.is_in_step or message.tag != replica.version:
            return LOST
        if not (self.out / folder.SUMMARY).exists():
            late = any(clients.answered.has_stage(n) for n, stage in enumerate(plan.stages) if stage.when != BEFORE)
            replica.round = plan.rounds if late else min(max(message.round, clients.answered.round + 1), plan.rounds)
            totals = self._totals | {"seconds": time.monotonic() - self._began}
            totals |= {"kernels": {replica.kernels}, "faults": {}, "history": [], "stages": {}}
            metrics = (summary.held_out_scores(replica) or {}).get("metrics", {})
            folder.describe(self.out, self._outline.toml, clients.task.files)
            results.store(self.out, replica, clients.task, self._outline, metrics, totals)
        self.is_finished = True
        epsilon = rounded_up(json.loads((self.out / folder.SUMMARY).read_bytes())["epsilon"])
        _LOG.info("run %s has ended at epsilon %s. Its results are in %s", self.id, epsilon, self.out)
        return Message(Kind.FINISH, replica.round, {}).encode()
