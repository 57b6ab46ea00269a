"""Turns tables into a Task: classification if the label has categories, else regression."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fedsketch.errors import FedsketchError
from fedsketch.problem.objective import Objective
from fedsketch.problem.task import Task
from fedsketch.tasks import networks, schemas
from fedsketch.tasks.classification import cross_entropy, score
from fedsketch.tasks.folders import by_name, data_files, key
from fedsketch.tasks.request import Request
from fedsketch.tasks.roster import Roster
from fedsketch.tasks.tables.blocks import Sheet
from fedsketch.tasks.tables.declared import declared_clients
from fedsketch.tasks.tables.derive import derive
from fedsketch.tasks.tables.features import encode
from fedsketch.tasks.tables.groups import clients_by_column
from fedsketch.tasks.tables.schema import Schema
from fedsketch.tasks.tables.sheets import SUFFIXES, read_sheet, read_sheets


def load(request: Request) -> Task:
    settings = request.settings
    model = request.model(networks.FOR_TABLES)
    public: dict[Path, list[Sheet]] = {}  # a test set that gives the schema is read only once

    def derived(path: Path) -> dict[str, Any]:
        if not settings.label:
            raise FedsketchError("task csv needs --label, the column to predict")
        public[path] = [sheet.in_memory() for sheet in read_sheets(path, [settings.label], settings.encoding)]
        return derive(path, public[path], settings.label, settings.client_column)

    schema = schemas.resolve(request, Schema, derived)
    if settings.label and key(settings.label) != key(schema.label):
        raise FedsketchError(f"label is {settings.label!r}, but the schema's label is {schema.label!r}")
    roster, test_data = _roster(request, schema), None
    if path := schemas.test_path(request):
        test_data = encode(schema, public.get(path) or read_sheets(path, schema.columns, settings.encoding))
        if not len(test_data[0]):
            raise FedsketchError(f"{path} holds no rows")
    inputs, target = sum(column.width for column in schema.features.values()), schema.target
    regression = None if target.categories else _regression(target.scale[1])
    return Task(
        build_model=partial(networks.FOR_TABLES[model], inputs, target.width),
        loss=regression.loss if regression else cross_entropy,
        score=regression.score if regression else score,
        test_data=test_data,
        model=model,
        example="a row of a CSV file",
        files=schemas.files_of(schema),
        **roster.fields(),
    )


def _regression(unit: float) -> Objective:
    return Objective(nn.MSELoss(), {"absolute_error": lambda outputs, targets: (outputs - targets).abs() * unit})


def _roster(request: Request, schema: Schema) -> Roster:
    settings = request.settings
    if settings.client_column:
        find = declared_clients if request.node and settings.ledger else clients_by_column
        return Roster(request, partial(find, request, schema), lambda batch: batch, encode(schema, []))
    return Roster[Path | None](
        request,
        lambda path: by_name(data_files(path, SUFFIXES)),
        lambda path: encode(schema, [read_sheet(path, schema.columns, settings.encoding)] if path else []),
        None,
    )
