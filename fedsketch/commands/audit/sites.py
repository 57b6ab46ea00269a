"""Real nodes with real ledgers, behind the real server, watched by an auditor who sits inside them."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.commands.dry_run import dry_run
from fedsketch.config.nodes import NodeConfig
from fedsketch.engines.local import LocalLink
from fedsketch.engines.node import Node
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.hub import Done, Hub
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.problem.task import Task
from fedsketch.settings import parse

INPUTS, HIDDEN, CLASSES = 8, 64, 4
DECLARED = 1000  # examples; the batch is as large, so that neighbours' samples differ in nothing else


def network() -> nn.Sequential:
    return nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, CLASSES))


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


@dataclass
class Record:
    """Of one run."""

    seen: list[object] = field(default_factory=list)  # all that left the nodes, but for noisy values and keys
    sums: list[Tensor] = field(default_factory=list)  # each round's, before any noise, in clip norms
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


def play(
    values: dict[str, Any], data: Sequence[Batch], weights: Iterable[nn.Module], nodes: int, ledgers: bool
) -> Record:
    """A round for each of `weights`, which the server puts in place of its own. `data` is by client."""
    task = Task(
        build_model=network,
        loss=_loss,
        score=lambda model, batch: {},
        client_data=data.__getitem__,
        train_size=DECLARED,
        clients=len(data),
    )
    server, record = dry_run(parse(values), task).server, Record()
    plan = server.setup.plan
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{number}.ledger" for number in range(nodes)] if ledgers else []
        books = [Ledger.create(path, LedgerTerms(100, plan.delta, "example", "server")) for path in paths]
        own = [parse({"ledger": path}) for path in paths] or [parse({})] * nodes
        link = _Link([Node(NodeConfig(number, nodes, own[number], task)) for number in range(nodes)], record)
        answered = 0
        for model in weights:
            server.replica.model.load_state_dict(model.state_dict())
            hub, link.tables = Hub(server, link), []  # a new hub sends every node the weights
            with contextlib.suppress(FedsketchError):  # a refusal is in the record
                hub.wait_for_quorum(everyone=True)
                hub.play_round()
            answered += bool(link.tables)
            record.sums.append(sum(link.tables, torch.zeros(1)) / values["clip_norm"])
        record.seen += [book.statement() for book in books]
        record.unpaid = sum(max(0, answered - sum(x.steps for x in book.statement()[1])) for book in books)
    return record
