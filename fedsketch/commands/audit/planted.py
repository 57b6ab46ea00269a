"""Small tasks with made-up rows, which have the same statistics and the same kind of evaluation as a user's run."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.commands.audit import neighbours
from fedsketch.commands.audit.sites import CLASSES
from fedsketch.config.preparation import Job
from fedsketch.problem.recipe import Recipe
from fedsketch.tasks.pretrained import head

_COLUMNS = ["amount", "code", "word"]
_WILD = torch.tensor([0.0, -1.0, 1e-30, 3e38, -3e38, 7.0, torch.nan])
Generator = torch.Generator


class Planted(NamedTuple):
    fields: dict[str, Any]  # of its Task
    rows: Callable[[int, bool, Generator], tuple[Tensor, ...]]  # so many, usual or wild, and last their ids
    weights: Callable[[bool, Generator], Tensor]  # ordinary or hostile


def _network(outputs: int | list[str]) -> Planted:
    """Its first outputs stand for the classes, or for the number that is predicted."""
    classes = min(outputs, CLASSES) if isinstance(outputs, int) else 0

    def predict(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        scores, labels = model(batch[0])[:, :classes], batch[1]
        return scores, labels.float() if classes == 1 else labels % classes

    def rows(count: int, wild: bool, random: Generator) -> tuple[Tensor, ...]:
        inputs, labels, ids = neighbours.examples(count, random)
        return inputs * (100 if wild else 1), labels, ids

    def weights(hostile: bool, random: Generator) -> Tensor:
        return neighbours.flat((neighbours.cancelling_weights if hostile else neighbours.ordinary_weights)(random))

    return Planted({"recipe": Recipe(outputs=classes or ("loss",), in_label_units=predict)}, rows, weights)


def _table(job: Job) -> Planted:
    from fedsketch.tasks.tables import without_schema  # these load the table library
    from fedsketch.tasks.tables.header import Header

    outputs = job.task.recipe.outputs
    assert isinstance(outputs, int)
    classes = [str(number) for number in range(min(outputs, CLASSES))] if outputs > 1 else None
    header = Header(label="label", classes=classes, inputs=_COLUMNS, categorical=["code"])
    size = len(neighbours.flat(without_schema.build_model(header)))

    def rows(count: int, wild: bool, random: Generator) -> tuple[Tensor, ...]:
        inputs, labels, ids = neighbours.examples(count, random)
        numbers, target = inputs[:, : len(_COLUMNS)].exp(), labels % len(classes) if classes else inputs.sum(1)
        hashes = (torch.randint(6, numbers.shape, generator=random) * 123_456_789).int()  # 0 is a missing cell
        numbers[:, -1] = torch.nan
        if wild:
            numbers, hashes = _WILD[torch.randint(len(_WILD), numbers.shape, generator=random)], hashes + 1
            target = target if classes else target * 1e30
        return numbers.where(hashes != 0, torch.nan), hashes, target, ids

    def weights(hostile: bool, random: Generator) -> Tensor:
        values = torch.randn(size, generator=random)
        return values.sign() * 2.0**26 if hostile else values / 10

    return Planted(without_schema.fields(header, job.server.setup.plan.rounds > 0), rows, weights)


def _head(job: Job) -> Planted:
    """The planted network's inputs stand for a pretrained model's features."""
    build = partial(head.Head, neighbours.INPUTS, CLASSES, 1.0)
    size, network = len(neighbours.flat(build())), _network(CLASSES)

    def weights(hostile: bool, random: Generator) -> Tensor:
        values = torch.randn(size, generator=random)
        return values.sign() * 2.0**26 if hostile else values / 10

    recipe = Recipe(before=job.task.recipe.before, outputs=CLASSES)
    return Planted({"build_model": build, "loss": head.loss, "recipe": recipe}, network.rows, weights)


def planted_for(job: Job) -> Planted:
    """For a run that has stages. Only heads, and tables with no schema, have any besides the evaluation."""
    if isinstance(job.server.replica.model, head.Head):
        return _head(job)
    return _table(job) if job.task.recipe.before else _network(json.loads(job.server.setup.plan.stages[-1].outputs))
