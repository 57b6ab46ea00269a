"""A task with stages whose sums show which rows went into them."""

import dataclasses

import torch
from torch import nn

from fedsketch.config.preparation import prepare
from fedsketch.federation.clients import Clients
from fedsketch.federation.hub import Hub
from fedsketch.federation.worker import Operator
from fedsketch.privacy.stages import BEFORE
from fedsketch.problem.recipe import Recipe
from fedsketch.problem.statistic import Statistic
from fedsketch.problem.task import Task
from fedsketch.settings import parse
from tests.wiring import CPU

ROWS = 40  # of a client


class Marks(Statistic):
    """Each row marks its own cell, and a unit's marks have norm 1."""

    def __init__(self, name, share, cells):
        self.name, self.share, self._cells = name, share, cells

    def cells(self, model):
        return self._cells

    def bounded_sum(self, model, batch, units):
        total = torch.zeros(self._cells, dtype=torch.float64)
        return total.index_add_(0, batch[0].argmax(1), torch.bincount(units)[units].double() ** -0.5)

    def finish(self, model, total, deviation):
        return {"units": total.sum().clamp(min=1)}


def _loss(model, batch):
    return model(batch[0])[:, 0]


def marked_task(clients=4, cells=None, rows_of_person=None, empty=(), stages=True):
    """Row i is the i-th unit vector, and so is its gradient."""
    size = clients * ROWS
    rows = [torch.arange(c * ROWS, (c + (c not in empty)) * ROWS) for c in range(clients)]
    marks = [Marks(name, share, cells or size) for name, share in (("first", 0.2), ("second", 0.1), ("last", 0.05))]
    return Task(
        build_model=lambda: nn.Linear(size, 1, bias=False),
        loss=_loss,
        score=lambda model, batch: {"loss": _loss(model, batch)},
        client_data=lambda client: (torch.eye(size)[rows[client]],),
        person_ids=(lambda client: rows[client] // rows_of_person) if rows_of_person else None,
        train_size=size // (rows_of_person or 1),
        clients=clients,
        has_fixed_rows=True,
        recipe=Recipe(before=marks[:2] * stages, after=marks[2:] * stages, outputs=("loss",)),
    )


def values_with(**values):
    return {"device": "cpu", "rounds": 3, "compression": 1, "clip_norm": 1, "lr": 0.01} | values


def job_for(task, **values):
    return prepare(parse(values_with(**values)), "local", task)


def clients_for(job, ledger=None, held=None, **changes):
    task, operator = dataclasses.replace(job.task, **changes), Operator(ledger, microbatch=16, is_the_server=True)
    return Clients(job.server.setup, task, held or range(task.clients), CPU, operator)


def moves_of(plan):
    """Each stage's number, and None for each round, in the order of a run."""
    before = sum(stage.when == BEFORE for stage in plan.stages)
    return [*range(before), *[None] * plan.rounds, *range(before, len(plan.stages))]


def play(server, link, moves=None):
    hub = Hub(server, link)
    hub.wait_for_quorum(everyone=True)
    return [hub.play_round(move) for move in (moves_of(server.setup.plan) if moves is None else moves)]


def sums_of(clients):
    """A list that gains each client's sum before its noise."""
    sums = []
    clients.worker.before_noise = lambda values: sums.append(values.clone())
    return sums
