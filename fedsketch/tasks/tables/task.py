"""Turns tables into a Task: classification if the label has classes, else regression."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.errors import FedsketchError
from fedsketch.problem.objective import Objective
from fedsketch.problem.recipe import Recipe
from fedsketch.problem.task import Task
from fedsketch.settings import OF_COLUMNS, flag_name
from fedsketch.tasks import networks, schemas
from fedsketch.tasks.classification import cross_entropy, score
from fedsketch.tasks.folders import by_name, data_files, key
from fedsketch.tasks.request import Request
from fedsketch.tasks.roster import Roster
from fedsketch.tasks.tables import without_schema
from fedsketch.tasks.tables.blocks import Sheet
from fedsketch.tasks.tables.coefficients import describe
from fedsketch.tasks.tables.declared import declared_clients
from fedsketch.tasks.tables.derive import derive
from fedsketch.tasks.tables.features import encode
from fedsketch.tasks.tables.groups import clients_by_column
from fedsketch.tasks.tables.header import header_for
from fedsketch.tasks.tables.reader import Reader, every_row
from fedsketch.tasks.tables.schema import Schema
from fedsketch.tasks.tables.sheets import SUFFIXES, read_sheets


def load(request: Request) -> Task:
    settings = request.settings
    models = [*networks.FOR_TABLES, without_schema.MODEL]
    model = request.model(models if _starts_from_a_schema(request) else models[::-1])
    public: dict[Path, list[Sheet]] = {}  # a test set that gives the schema is read only once
    if model == without_schema.MODEL:
        if settings.schema_file:
            raise FedsketchError(f"model {model} learns its columns privately: leave out --schema, and give --classes")
        header = header_for(request)
        reader, fields = (
            without_schema.reader_for(header, bool(request.site)),
            without_schema.fields(header, settings.rounds != 0, partial(_public_texts, request, header.inputs)),
        )
    else:
        schema = _schema(request, public)
        reader, fields = Reader(list(schema.columns), schema.label, partial(encode, schema)), _fields(schema, model)
    if settings.label and key(settings.label) != key(reader.label):
        raise FedsketchError(f"label is {settings.label!r}, but the schema's label is {reader.label!r}")
    if settings.person_column and key(settings.person_column) in map(key, reader.columns):
        raise FedsketchError(f"the person column {settings.person_column!r} cannot be an input or the label too")
    roster = roster_for(request, reader, counted=not fields["recipe"].before)
    test_data = None if settings.rounds == 0 else test_rows(request, reader, public)
    return Task(test_data=test_data, example="a row of a CSV file", **fields, **roster.fields())


def test_rows(request: Request, reader: Reader, opened: Mapping[Path, list[Sheet]] = {}) -> tuple[Tensor, ...] | None:
    """The test set, if this process reads one."""
    if not (path := schemas.test_path(request)):
        return None
    rows = reader.read(opened.get(path) or read_sheets(path, reader.columns, request.settings.encoding), every_row)
    if not len(rows[0]):
        raise FedsketchError(f"{path} holds no rows")
    return rows


def _public_texts(request: Request, columns: list[str]) -> dict[str, set[str]]:
    """Some values of each column of the test set. A frequent category is among those of a file's first rows."""
    texts, path = {name: set[str]() for name in columns}, schemas.test_path(request)
    for sheet in read_sheets(path, columns, request.settings.encoding) if path else ():
        for block in itertools.islice(sheet.blocks(), 1):
            for name in columns:
                texts[name].update(block.cells(name).texts.to_pylist())
    return texts


def _starts_from_a_schema(request: Request) -> bool:
    """Whether the default model is `linear`. Flags that describe the columns choose `additive`, if it can run."""
    settings = request.settings
    if settings.schema_file or schemas.FILE in request.files:
        return True
    describes = any(getattr(settings, name) for name in OF_COLUMNS)
    return settings.test_data is not None and (not describes or settings.unit == "client" or bool(settings.batch_size))


def _schema(request: Request, public: dict[Path, list[Sheet]]) -> Schema:
    settings = request.settings
    is_written = settings.schema_file and settings.schema_file.suffix.lower() == ".toml"
    if is_written and (idle := [name for name in OF_COLUMNS if getattr(settings, name)]):
        raise FedsketchError(f"{flag_name(idle[0])} does not go with a written schema: say that in the schema")

    def derived(path: Path) -> dict[str, Any]:
        if not settings.label:
            raise FedsketchError("task csv needs --label, the column to predict")
        public[path] = [sheet.in_memory() for sheet in read_sheets(path, [settings.label], settings.encoding)]
        return derive(path, public[path], settings.label, settings)

    return schemas.resolve(request, Schema, derived)


def _fields(schema: Schema, model: str) -> dict[str, Any]:
    """The part of a Task that concerns its model."""
    inputs, target = schema.width, schema.target
    fields = {
        "build_model": partial(networks.FOR_TABLES[model], inputs, target.width),
        "model": model,
        "files": schemas.files_of(schema),
    }
    recipe = Recipe(outputs=target.width, active_inputs=len(schema.features), describe=partial(describe, schema))
    if target.categories:
        return fields | {"loss": cross_entropy, "score": score, "recipe": recipe}
    centre, unit = target.scale

    def in_label_units(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return model(batch[0]).double() * unit + centre, batch[1].double() * unit + centre

    objective = Objective(nn.MSELoss(), {"absolute_error": lambda outputs, targets: (outputs - targets).abs() * unit})
    recipe = replace(recipe, label_scale=lambda _: (centre, unit), in_label_units=in_label_units)
    return fields | {"loss": objective.loss, "score": objective.score, "recipe": recipe}


def roster_for(request: Request, reader: Reader, counted: bool) -> Roster:
    settings = request.settings
    reader = reader.with_ids(settings.person_column) if settings.person_column else reader
    if settings.client_column:
        find = declared_clients if request.node and settings.ledger else clients_by_column
        return Roster(request, partial(find, request, reader), lambda batch: batch, reader.read([], every_row), counted)
    return Roster[Path | None](
        request,
        lambda path: by_name(data_files(path, SUFFIXES)),
        lambda path: reader.read(read_sheets(path, reader.columns, settings.encoding) if path else [], reader.select),
        None,
        counted,
    )
