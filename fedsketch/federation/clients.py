"""The clients' side of the round: follow the broadcasts, and answer each of the server's calls at most once."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fedsketch.errors import FedsketchError
from fedsketch.federation import runs, wire
from fedsketch.federation.accounts import Accounts, require_unpaid
from fedsketch.federation.digests import DataDigests
from fedsketch.federation.held import replica_of
from fedsketch.federation.replica import first_weights_are_public
from fedsketch.federation.sessions import Sessions, digest_of_run
from fedsketch.federation.setup import Setup
from fedsketch.federation.wire import Kind, Message
from fedsketch.federation.worker import Operator
from fedsketch.methods import WorkerMethod, sparse
from fedsketch.methods.base import Tensors
from fedsketch.privacy import rules
from fedsketch.privacy.answered import Answered
from fedsketch.privacy.ledger import Entry
from fedsketch.privacy.mechanisms.base import Mechanism, Releases, Spec
from fedsketch.privacy.redaction import redact_errors
from fedsketch.privacy.secure_sum.signed import Keyring
from fedsketch.problem.evaluation import Evaluation
from fedsketch.problem.task import Task
from fedsketch.sketch.quantising import quantise

_MOST_SHOWN = 32  # clients of one process whose own scores are computed


def log_own_scores(client: str, scores: dict[str, Any]) -> None:
    figures = ", ".join(f"{name} {value:.3g}" for name, value in scores["metrics"].items()) or "no figures"
    text = "exact figures of client %s on its %d held-out rows, which are not private and are never sent: %s"
    logging.getLogger(__name__).warning(text, client, scores["units"], figures)


def hello(held: range, kernels: str = "cpu", refusal: str = "", keys: Tensors | None = None) -> bytes:
    texts = {name: wire.pack_bytes(text.encode()) for name, text in (("kernels", kernels), ("refusal", refusal[:1000]))}
    return Message(Kind.HELLO, 0, {"held": torch.tensor([held.start, held.step]), **texts, **(keys or {})}).encode()


LOST = Message(Kind.LOST, 0, {}).encode()


def _split(setup: Setup, task: Task, held: range) -> str:
    """Names all that the server has chosen and that decides which of these clients' units are held out."""
    chosen = repr((setup.text, sorted(task.files.items()), held))
    return hashlib.sha256(chosen.encode()).hexdigest() if setup.plan.held_out else ""


class Clients:
    """The clients that one process holds. They share a replica, whose weights follow the broadcasts alone."""

    run: str  # the run's id; empty if the server sends none
    answered: Answered
    _open: int  # the number of the latest round or stage, in messages
    _tag: int  # its tag
    _taking_part: list[int]  # in it, until its second request
    is_in_step: bool  # whether the replica has had every update
    _memory: defaultdict[int, Tensors]  # what the method keeps for each client
    _secrets: dict[int, Tensors]  # each client's secrets in the round's secure sum
    _sessions: Sessions | None  # their keys in the signed one

    def __init__(
        self, setup: Setup, task: Task, held: range, device: torch.device, operator: Operator | None = None
    ) -> None:
        self.setup, self.held, self._plan, self._mechanism = setup, held, setup.plan, setup.plan.mechanism
        self._operator = operator = operator or Operator()
        self.task, self._accounts = task, None
        self.cost = 0.0  # the epsilon that its ledger would show at the end of the run
        if operator.ledger:
            with self._ledger_errors():
                self._accounts = Accounts(
                    operator.ledger, setup.plan, held, task.client_name, _split(setup, task, held)
                )
        self._digests = DataDigests(task)
        self.on_own_scores: Callable[[str, dict[str, Any]], None] = log_own_scores
        task = dataclasses.replace(task, client_data=self._digests.read)
        self.replica = replica_of(setup, task, device, first_weights_are_public(task))
        self.worker = setup.build_worker(self.replica, task, held, operator)
        self.restore(None)

    def _ledger_errors(self) -> contextlib.AbstractContextManager[None]:
        """They hold names, paths and limits. A server elsewhere gets the same words for all, and the log the cause."""
        return (
            contextlib.nullcontext() if self._operator.is_the_server else redact_errors("the node's check of the run")
        )

    def handle(self, data: bytes) -> Iterator[bytes]:
        """The replies, each made as it is taken."""
        message = wire.decode(data, self.replica.device)
        if message.kind == Kind.START:
            yield self._start(message)
        elif message.kind == Kind.UPDATE:
            self._update(message)
        elif message.kind == Kind.ASK:
            yield from self._uploads(message)
            self._show_own_scores(message)
        elif message.kind == Kind.REQUEST:
            yield from self._answers(message)
        elif message.kind == Kind.SECURE:
            yield from self._next_phase(message)
        elif message.kind == Kind.SAVE:  # only methods whose sums have all their noise keep a memory
            yield from (Message(Kind.MEMORY, 0, x, client).encode() for client, x in self._memory.items() if x)
        elif message.kind == Kind.MEMORY and message.client in self.held:
            self._memory[message.client] = message.tensors
        else:
            raise FedsketchError(f"a client received a message of kind {message.kind.name}")
        self._keep_notes()

    def _show_own_scores(self, ask: Message) -> None:
        """The exact figures on each client's held-out units. Nothing about them, failure included, is sent."""
        stage = self.replica.stage_of(ask)
        evaluation = None if stage is None else self.replica.statistics[stage]
        for client in self._taking_part[:_MOST_SHOWN] if isinstance(evaluation, Evaluation) else ():
            with contextlib.suppress(Exception), self.worker.query.data.in_private("scoring", client):
                assert isinstance(evaluation, Evaluation)
                scores = evaluation.exact(self.replica.model, self.worker.query.data.held_out(client).batch)
                self.on_own_scores(self.task.client_name(client), scores)

    def _keep_notes(self) -> None:
        """They serve --resume, so they end with the last round."""
        if self.replica.round < self._plan.rounds:
            self._digests.compare(self.run)
        else:
            self.forget_notes()

    def forget_notes(self) -> None:
        self._digests.forget(self.run)
        if self._accounts:
            self._accounts.forget(self.run)

    def _start(self, message: Message) -> bytes:
        if wire.unpack_bytes(message.tensors["setup"]) != self.setup.text.encode():
            raise FedsketchError("the server changed the plan during the run")
        self.replica.restore(wire.under("replica", message.tensors))
        if self.answered == Answered():
            self._join(runs.id_in(message.tensors), self._sessions.export() if self._sessions else None)
            with self._ledger_errors():
                self._admit(message.round)
        fingerprint = message.tensors.get("replica.fingerprint")  # it comes with tables, which need the first weights
        self.is_in_step = fingerprint is None or self.replica.matches(fingerprint)
        self._taking_part, self._secrets = [], {}
        keys = self._sessions.announced() if self._sessions else {}
        lack = {} if self.is_in_step else {"other_weights": torch.tensor([True])}
        return hello(self.held, self.replica.kernels, keys=keys | lack)

    def _join(self, run: str, secrets: Tensors | None) -> None:
        self.run = run
        if self._mechanism.needs_keys:
            keyring = self._operator.keyring or Keyring.simulated(self._plan.clients)
            self._sessions = Sessions(keyring, digest_of_run(self.setup.text, run, self.task.files), self.held, secrets)

    def _admit(self, round: int) -> None:
        """Refuses a run that another ledger has paid for so far, or whose remaining rounds do not fit."""
        has_begun = round or self.replica.results
        if not self._accounts:
            return require_unpaid(self.run, self.held) if has_begun else None
        begun = list(self.replica.results)
        if self._operator.server:  # whose word on what is over is not taken, as it could still ask for it
            self.answered = self._accounts.answered(self.run)
            round, begun = self.answered.round + 1, list(filter(self.answered.has_stage, range(len(self._plan.stages))))
        if has_begun or self._operator.server:
            self._accounts.require_same_ledgers(self.run)
        self.cost = self._accounts.require_room(round, begun)
        if self._operator.server and self._plan.cohorts.partial:  # it is admitted with room for one turn
            self.cost = self._accounts.after_all_turns()

    def _update(self, message: Message) -> None:
        self.is_in_step &= message.tag == self.replica.version
        self._taking_part, self._secrets = [], {}
        if self.is_in_step:
            self.replica.apply(message, self._memory.values())

    def _encode(self, kind: Kind, client: int, tensors: Tensors, phase: int = 0) -> bytes:
        return Message(kind, self._open, tensors, client, self._tag, phase).encode()

    def _uploads(self, ask: Message) -> Iterator[bytes]:
        plan, stage, self._taking_part, self._secrets = self._plan, self.replica.stage_of(ask), [], {}
        if not (self._enter_round(ask) if stage is None else self._enter_stage(stage, ask)):
            yield LOST
            return
        self._open, self._tag = ask.round, ask.tag
        cohort: Sequence[int]
        if self._sessions:
            self._mechanism.require_cohort(len(cohort := self._sessions.cohort_in(ask)))
        else:
            cohort = plan.cohorts.known_to(
                ask.tensors["cohort"].tolist() if "cohort" in ask.tensors else None, ask.round
            )
        clients = [client for client in cohort if client in self.held]
        if self._accounts:
            entry = Entry(self._operator.server, self.setup.purpose, self.answered.round, self.answered.stages)
            with self._ledger_errors():
                clients = self._accounts.charge(clients, len(cohort), self.run, stage, entry)
        self._taking_part, (mechanism, spec, releases) = clients, self._sum(stage, len(cohort))
        if self._sessions:
            spec = dataclasses.replace(spec, members=len(cohort), mask=self._sessions.masks_for(ask))
        for client, upload in zip(clients, mechanism.upload(spec, clients, releases, self._secrets), strict=True):
            yield self._encode(wire.REPLIES[mechanism.topic], client, upload)

    def _enter_round(self, ask: Message) -> bool:
        """False, with nothing spent, if the replica is not the server's."""
        replica = self.replica
        self.answered.require_new_round(self._plan, ask.round)
        tensors = replica.turn_to(ask)
        self.is_in_step = self.is_in_step and ask.tag == replica.tag and replica.matches(tensors["course"][1:])
        if self.is_in_step:
            clip_scale, most = float(tensors["course"][0]), rules.most_clip_scale(self._plan)
            if not 1 / most <= clip_scale <= most:
                raise FedsketchError("the server asked for a clip norm that the plan does not allow")
            self.answered.round, replica.clip_scale = ask.round, clip_scale
        return self.is_in_step

    def _enter_stage(self, stage: int, ask: Message) -> bool:
        self.is_in_step = self.is_in_step and ask.tag == self.replica.version
        if self.is_in_step:
            next_round = ask.tensors.get("next_round", torch.tensor([0]))
            if (next_round.dtype, next_round.shape) != (torch.int64, (1,)):
                raise FedsketchError("received a call whose next round is no whole number")
            self.answered.enter_stage(self._plan, stage, int(next_round))
        return self.is_in_step

    def _sum(self, stage: int | None, members: int) -> tuple[Mechanism, Spec, Releases]:
        """What these clients' part in a round or a stage is made with."""
        if stage is None:
            releases = functools.partial(self.worker.releases, members=members)
            return self._mechanism, self.replica.spec(self._memory), releases
        releases = functools.partial(self.worker.releases_of_stage, stage, members=members)
        return self._plan.for_stage(stage).mechanism, self.replica.spec_of_stage(stage), releases

    def _answers(self, request: Message) -> Iterator[bytes]:
        method, index = self.replica.method, request.tensors.get("index")
        if not isinstance(method, WorkerMethod):
            raise FedsketchError("received a second request, which this method does not make")
        if index is None or not sparse.is_index(index, method.size):
            raise FedsketchError(f"received a request that does not hold ascending coordinates below {method.size}")
        clients, self._taking_part = self._taking_part if request.round == self.answered.round == self._open else [], []
        for client in clients:
            exact = {"exact": method.answer(index, self._memory[client])}
            yield self._encode(Kind.ANSWER, client, quantise(exact, self.setup.upload_bits))

    def _next_phase(self, call: Message) -> Iterator[bytes]:
        if call.round == self._open and call.client in self._secrets:
            mechanism, spec, releases = self._sum(
                self.replica.stage_of(call), len(self._plan.cohorts.members(call.round))
            )
            reply = mechanism.go_on(spec, call.client, call.tensors, releases, self._secrets[call.client])
            yield self._encode(Kind.SECURE, call.client, reply, call.phase)

    def export(self) -> Tensors:
        """All that carries over to the next message, for engines whose processes do not."""
        marks = [self.answered.round, self.answered.stages, self.is_in_step, self._open, self.replica.clip_scale]
        return {
            "marks": torch.tensor(marks, dtype=torch.float64),
            **runs.as_tensors(self.run),
            "taking_part": torch.tensor(self._taking_part, dtype=torch.int64),
            **wire.prefixed("replica", self.replica.export()),
            **wire.prefixed("session", self._sessions.export() if self._sessions else {}),
            **wire.numbered("memory", self._memory),
            **wire.numbered("member", self._secrets),
        }

    def restore(self, state: Tensors | None) -> None:
        """Returns to an exported state, or with None to before the start."""
        self.run, self.answered, self.is_in_step, self._open, self._tag = "", Answered(), False, -1, 0
        self._taking_part, self._memory, self._secrets, self._sessions = [], defaultdict(dict), {}, None
        if state is None:
            return
        self._join(runs.id_in(state), wire.under("session", state))
        self.replica.restore(wire.under("replica", state))
        *marks, self.replica.clip_scale = state["marks"].tolist()
        round, stages, in_step, self._open = map(int, marks)
        self.answered, self.is_in_step = Answered(round, stages), bool(in_step)
        self._tag = self.replica.tag if self._open < self._plan.rounds else self.replica.version
        self._taking_part = state["taking_part"].tolist()
        self._memory.update(wire.by_number(wire.under("memory", state, self.replica.device)))
        self._secrets = wire.by_number(wire.under("member", state))
