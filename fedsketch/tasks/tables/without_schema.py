"""The task of a table that has no schema: the additive model, whose first stages learn the columns privately."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.errors import FedsketchError
from fedsketch.problem.description import Description
from fedsketch.problem.recipe import Features, Recipe
from fedsketch.tasks import schemas
from fedsketch.tasks.tables import additive, raw
from fedsketch.tasks.tables.additive import Additive, effects
from fedsketch.tasks.tables.blocks import Sheet
from fedsketch.tasks.tables.header import Header
from fedsketch.tasks.tables.reader import Reader, Select, every_row

PublicTexts = Callable[[], Mapping[str, Collection[str]]]  # values of each column that anyone may know

MODEL = "additive"
_DESCRIBING = 2  # the first stages, which are all that a run without training plays
_DEFAULTS = {
    "rounds": additive.ROUNDS,
    "clip_norm": additive.CLIP_NORM,
    "lr": additive.LEARNING_RATE,
    "lr_schedule": additive.SCHEDULE,
    "momentum": additive.MOMENTUM,
    "compression": 1.0,
}


def _without_labels(columns: Sequence[str], sheets: Sequence[Sheet], select: Select) -> tuple[Tensor, ...]:
    table = raw.read(sheets, columns, select=select)
    return table.numbers, table.hashes, torch.zeros(len(table.numbers), dtype=torch.int64)


def reader_for(header: Header, lenient: bool = False) -> Reader:
    """Where the server chooses the label, a row without one is left out: to refuse it would tell the server."""
    if not header.label:
        return Reader(header.inputs, "", partial(_without_labels, header.inputs))

    def read(sheets: Sequence[Sheet], select: Select) -> tuple[Tensor, ...]:
        table = raw.read(
            sheets, header.inputs, label=header.label, classes=header.classes, select=select, lenient=lenient
        )
        assert table.labels is not None
        return table.numbers, table.hashes, table.labels

    labelled = partial(raw.labelled, name=header.label, classes=header.classes)
    return Reader([*header.inputs, header.label], header.label, read, labelled if lenient else every_row)


def _classes(header: Header) -> int | None:
    """Without a label, all rows are in one of two classes, which take the least of the histograms' budget."""
    return (len(header.classes or ()) or None) if header.label else 2


def build_model(header: Header) -> Additive:
    return Additive([name in header.categorical for name in header.inputs], _classes(header))


def _score(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    assert isinstance(model, Additive)
    outputs, targets = model(batch[0], batch[1]), batch[2]
    if model.classes:
        return {"accuracy": outputs.argmax(1) == targets, "loss": F.cross_entropy(outputs, targets, reduction="none")}
    return {"absolute_error": (outputs - targets).abs(), "loss": ((outputs - targets) / model.label_scale).square()}


def _features(model: nn.Module, batch: Batch) -> Batch:
    assert isinstance(model, Additive)
    return model.features(batch[0], batch[1]), batch[2]


def _label_scale(model: nn.Module) -> tuple[float, float]:
    assert isinstance(model, Additive)
    return float(model.label_mean), float(model.label_scale)


def _describe(header: Header, public_texts: PublicTexts, model: nn.Module) -> Description:
    assert isinstance(model, Additive)
    return effects.describe(header, model, public_texts())


def fields(header: Header, trains: bool, public_texts: PublicTexts = dict) -> dict[str, Any]:
    """The part of a Task that concerns its model."""
    if trains and not header.label:
        raise FedsketchError("a run that trains needs a label")
    recipe = Recipe(
        before=additive.stages() if trains else additive.stages()[:_DESCRIBING],
        after=additive.final_stages() if trains else (),
        features=Features(_features, additive.loss_on_features),
        defaults=_DEFAULTS,
        outputs=_classes(header) or 1,
        label_scale=_label_scale,
        describe=partial(_describe, header, public_texts),
    )
    return {
        "build_model": partial(build_model, header),
        "loss": additive.loss,
        "score": _score,
        "model": MODEL,
        "files": schemas.files_of(header, schemas.HEADER),
        "recipe": recipe,
    }
