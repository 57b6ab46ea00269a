"""Real nodes with real ledgers, behind the real server, watched by an auditor who sits inside them."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, tensors_of
from fedsketch.config.nodes import NodeConfig
from fedsketch.engines.local import LocalLink
from fedsketch.engines.node import Node
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.hub import Done, Hub
from fedsketch.federation.server import Server
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.privacy.stages import HELD_OUT
from fedsketch.problem.task import Task
from fedsketch.settings import parse

INPUTS, HIDDEN, CLASSES = 8, 64, 4
DECLARED = 1000  # examples; the batch is as large, so that neighbours' samples differ in nothing else


def network() -> nn.Sequential:
    return nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, CLASSES))


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


class Move(NamedTuple):
    """A sum that the server asks for."""

    stage: int | None  # None: a round of training
    weights: Tensor  # flat; the server puts them in place of its own


@dataclass
class Record:
    """Of one run."""

    seen: list[object] = field(default_factory=list)  # all that left the nodes, but for noisy values and keys
    sums: list[Tensor] = field(default_factory=list)  # each move's, before any noise, in clip norms
    unpaid: int = 0  # rounds that a node answered and its ledger does not show


class _Link(LocalLink):
    """Carries letters in this process, and notes the replies and each client's table before its noise."""

    def __init__(self, nodes: Sequence[Node], record: Record) -> None:
        super().__init__([])
        self._nodes, self._record = nodes, record
        self.tables: list[Tensor] = []

    def nodes(self) -> range:
        return range(len(self._nodes))

    def poll(self) -> Iterator[tuple[int, bytes | Done]]:
        for number in list(self._letters):
            node = self._nodes[number]
            if node.clients:
                node.clients.worker.before_noise = lambda table: self.tables.append(table.double().cpu().clone())
            for reply in node.answer(self._letters.pop(number)):
                kind = wire.kind_of(reply)
                self._record.seen.append(reply if kind == wire.Kind.HELLO else (number, kind, len(reply)))
                yield number, reply
            yield number, Done()


def task_on(data: Sequence[Batch], has_ids: bool, **fields: Any) -> Task:
    """`data` is by client, and its last tensor holds the rows' ids. `fields` take the place of the planted network."""
    planted: dict[str, Any] = {"build_model": network, "loss": _loss, "score": lambda *x: {"loss": _loss(*x)}}
    return Task(
        **planted | fields,
        client_data=lambda client: tuple(tensors_of(data[client])[:-1]),
        person_ids=(lambda client: tensors_of(data[client])[-1]) if has_ids else None,
        train_size=DECLARED,
        clients=len(data),
    )


def play(server: Server, task: Task, moves: Iterable[Move], nodes: int, ledgers: bool) -> Record:
    plan, record = server.setup.plan, Record()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{number}.ledger" for number in range(nodes)] if ledgers else []
        terms = LedgerTerms(100, plan.delta, plan.unit if plan.protected.within_client else "example", "server")
        books = [Ledger.create(path, terms) for path in paths]
        own = [parse({"ledger": path}) for path in paths] or [parse({})] * nodes
        link = _Link([Node(NodeConfig(number, nodes, own[number], task)) for number in range(nodes)], record)
        due = 0
        for stage, weights in moves:
            server.replica.set_weights(weights)
            hub, link.tables = Hub(server, link), []  # a new hub sends every node the weights
            with contextlib.suppress(FedsketchError):  # a refusal is in the record
                hub.wait_for_quorum(everyone=True)
                hub.play_round(stage)
            due += bool(link.tables) and (stage is None or plan.stages[stage].when != HELD_OUT)  # which has a credit
            bound = (plan if stage is None else plan.for_stage(stage)).clip_norm or 1
            record.sums.append(sum(link.tables, torch.zeros(1)) / bound)
        record.seen += [book.statement() for book in books]
        record.unpaid = sum(max(0, due - sum(x.steps for x in book.statement()[1])) for book in books)
    return record
