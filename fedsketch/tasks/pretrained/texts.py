"""Task csv with a text column and a label: a pretrained model classifies the texts."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.settings import Settings, names_in
from fedsketch.tasks import schemas
from fedsketch.tasks.folders import key
from fedsketch.tasks.pretrained import columns
from fedsketch.tasks.pretrained.backbones import ForTexts
from fedsketch.tasks.pretrained.examples import Examples
from fedsketch.tasks.pretrained.tuning import Tuning, tune_of, tuning_for
from fedsketch.tasks.request import Request
from fedsketch.tasks.tables import raw
from fedsketch.tasks.tables.blocks import Sheet, joined
from fedsketch.tasks.tables.categories import Categories
from fedsketch.tasks.tables.cells import MISSING, category
from fedsketch.tasks.tables.reader import Reader, Select, every_row
from fedsketch.tasks.tables.sheets import read_sheets
from fedsketch.tasks.tables.task import roster_for, test_rows


def tuning_and_examples(settings: Settings, classes: Sequence[str], device: torch.device) -> tuple[Tuning, Examples]:
    backbone = ForTexts(str(settings.model), settings.frozen_dtype, settings.context, tune_of(settings) != "head")
    tuning = tuning_for(backbone, classes, settings, device)
    return tuning, Examples(tuning.inputs, tuning.inputs(""), str.encode)


def load(request: Request) -> Task:
    settings = request.settings
    if settings.prompt_column:
        raise FedsketchError("prompt-column is for a language model, which takes no label")
    header = columns.header_for(request, partial(_classes, settings))
    if not header.classes:
        raise FedsketchError("a text classifier needs --classes, or a --test-data that holds every class")
    tuning, examples = tuning_and_examples(settings, header.classes, request.device())
    categories, column = Categories(header.classes), header.inputs[0]

    def read(sheets: Sequence[Sheet], select: Select) -> tuple[Tensor, ...]:
        texts, labels = list[str](), [np.zeros(0, np.int64)]
        for block in columns.blocks_of(sheets, select):
            texts += columns.texts_in(block, column)
            labels.append(categories.labels(block, header.label))
        return examples.places(texts), joined(labels)

    # Where the server chooses the label, a row without one is left out: to refuse it would tell the server.
    select = partial(raw.labelled, name=header.label, classes=header.classes) if request.site else every_row
    reader = Reader([column, header.label], header.label, read, select)
    clients, row_ids = examples.of_clients(roster_for(request, reader, counted=not tuning.counts_units))
    test = test_rows(request, reader)
    return Task(
        test_data=test and examples.batch(test),
        example="a row with a text",
        files=schemas.files_of(header, schemas.HEADER),
        **tuning.fields(header.label, row_ids),
        **clients,
    )


def _classes(settings: Settings) -> list[str] | None:
    """The declared ones, or else those of the test set, which is public."""
    if settings.classes or not settings.test_data:
        return names_in(settings.classes) or None
    schemas.require_apart(settings.test_data, settings.data_dir)
    found = {category(text): text for text in sorted(set(_labels(settings.test_data, settings)), reverse=True)}
    return sorted(text for text in found.values() if key(text) not in MISSING)


def _labels(path: Path, settings: Settings) -> Iterator[str]:
    label = str(settings.label)
    for block in columns.blocks_of(read_sheets(path, [label], settings.encoding), every_row):
        yield from block.cells(label).texts.to_pylist()
