"""Turns tables into a Task: classification if the label has categories, else regression."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.errors import FedsketchError
from fedsketch.problem.objective import Objective
from fedsketch.problem.task import Task
from fedsketch.tasks import networks, schemas
from fedsketch.tasks.classification import cross_entropy, score
from fedsketch.tasks.folders import Roster, by_name, files_in, key
from fedsketch.tasks.request import Request
from fedsketch.tasks.tables.cells import MISSING, Numbers, category
from fedsketch.tasks.tables.declared import declared_clients
from fedsketch.tasks.tables.schema import Column, Schema, data_rows, derive
from fedsketch.tasks.tables.sheets import SUFFIXES, Sheet, read_sheet, read_sheets


def load(request: Request) -> Task:
    settings = request.settings
    model = request.model(networks.FOR_TABLES)
    schema = schemas.resolve(request, Schema, partial(derive, settings=settings))
    if settings.label and key(settings.label) != key(schema.label):
        raise FedsketchError(f"label is {settings.label!r}, but the schema's label is {schema.label!r}")
    roster: Roster
    if settings.client_column and request.node and settings.ledger:
        roster = Roster(request, partial(declared_clients, request, schema), partial(encode, schema), [])
    elif settings.client_column:
        roster = Roster(request, partial(_by_column, settings.client_column, schema), partial(encode, schema), [])
    else:
        roster = Roster(
            request,
            lambda path: by_name(files_in(path, SUFFIXES)),
            lambda path: encode(schema, [read_sheet(path, schema.columns)] if path else []),
            None,
        )
    test_data = None
    if path := schemas.test_path(request):
        test_data = encode(schema, read_sheets(path, schema.columns))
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


def _by_column(name: str, schema: Schema, path: Path) -> dict[str, list[Sheet]]:
    """A row that holds only a client's name is no example. It keeps a client without any on the list."""
    clients = defaultdict(list)
    for sheet in read_sheets(path, [*schema.columns, name]):
        place, texts, lines = sheet.column(name), dict(sheet.lines), defaultdict[str, list](list)
        for line, cells in sheet.rows():
            if not cells[place]:
                raise sheet.error(line, f"column {name!r} names no client")
            only_names = sum(map(bool, cells)) == 1 and key(name) != key(schema.label)
            lines[category(cells[place])] += [] if only_names else [(line, texts[line])]
        for client, own in lines.items():
            clients[client].append(replace(sheet, lines=own))
    return clients


def encode(schema: Schema, sheets: Iterable[Sheet]) -> tuple[Tensor, Tensor]:
    """Features in the schema's order, and the labels."""
    inputs = [np.zeros((0, sum(column.width for column in schema.features.values())), np.float32)]
    labels = [np.zeros((0, schema.target.width), np.float32)]
    known = frozenset(category(name) for column in schema.columns.values() for name in column.categories or ())
    for sheet in sheets:
        block = partial(_block, sheet, list(data_rows(sheet, known)), Numbers(sheet, schema.decimal))
        inputs.append(np.hstack([block(name, column, False) for name, column in schema.features.items()]))
        labels.append(block(schema.label, schema.target, True))
    targets = torch.from_numpy(np.concatenate(labels))
    return torch.from_numpy(np.concatenate(inputs)), targets.argmax(1) if schema.target.categories else targets


def _block(
    sheet: Sheet, rows: list[tuple[int, list[str]]], numbers: Numbers, name: str, column: Column, is_label: bool
) -> np.ndarray:
    """A scaled number, or a 1 at the category. A missing value is all zeros."""
    block, place = np.zeros((len(rows), column.width), np.float32), sheet.column(name)
    places = {category(title): index for index, title in enumerate(column.categories or ())}
    centre, unit = (0, 1) if places else column.scale
    unknown = []
    for row, (line, cells) in enumerate(rows):
        cell = cells[place]
        if places and category(cell) in places:
            block[row, places[category(cell)]] = 1
        elif not places and (value := numbers.read(line, name, cell)) is not None:
            block[row, 0] = (value - centre) / unit
        elif cell.lower() not in MISSING:
            unknown.append((line, f"{cell!r} in column {name!r} is not among the schema's {column.categories}"))
        elif is_label:
            raise sheet.error(line, f"the label {name!r} is missing")
    if unknown and is_label:
        raise sheet.error(*unknown[0])
    if unknown:
        warnings.warn(f"{sheet.error(*unknown[0])}; {len(unknown)} such cells count as missing", stacklevel=1)
    elif rows and not is_label and all(cells[place].lower() in MISSING for _, cells in rows):
        warnings.warn(f"{sheet.error(rows[0][0], f'column {name!r} has no value in any row')}", stacklevel=1)
    return block
