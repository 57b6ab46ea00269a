"""All that is public about a table with no schema: the names of its columns, and of its label's classes."""

from fnmatch import fnmatchcase
from typing import Any

from pydantic import Field

from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings, names_in
from fedsketch.tasks import schemas
from fedsketch.tasks.folders import files_in, key
from fedsketch.tasks.request import Request
from fedsketch.tasks.tables.sheets import SUFFIXES, column_names

MOST_INPUTS, MOST_CLASSES = 1000, 1000


class Header(schemas.Strict):
    label: str  # empty in a run that only describes the columns
    classes: schemas.Names | None = Field(None, min_length=2, max_length=MOST_CLASSES)  # None: the label is a number
    inputs: schemas.Names = Field(min_length=1, max_length=MOST_INPUTS)
    categorical: schemas.Names = Field(default_factory=list)  # inputs whose numbers are codes


def _matches(name: str, pattern: str) -> bool:
    return key(name) == key(pattern) or fnmatchcase(key(name), key(pattern))


def allows(own: Settings, inputs: list[str]) -> bool:
    """Whether a node's operator has left none of these columns out, by `ignore` or by naming the `columns`."""
    listed = not own.columns or set(map(key, inputs)) <= set(map(key, names_in(own.columns)))
    return listed and not any(_matches(name, pattern) for name in inputs for pattern in names_in(own.ignore))


def matching(names: list[str], settings: Settings, setting: str) -> list[str]:
    """The names that the patterns in a setting match. A pattern that matches none is surely a slip."""
    found = set[str]()
    for pattern in names_in(getattr(settings, setting)):
        own = {name for name in names if _matches(name, pattern)}
        if not own:
            raise FedsketchError(f"{setting} names {pattern!r}, which matches no column of {', '.join(names[:40])}")
        found |= own
    return [name for name in names if name in found]


def looks_like_a_row(names: list[str], headers: list[list[str]]) -> bool:
    """For one of the files' first lines, in which no column is known by its name. One that two share is a header."""
    has_number = any(name[:1].isdigit() and not any(map(str.isalpha, name)) for name in map(str.strip, names))
    return has_number and sum(set(map(key, names)) == set(map(key, header)) for header in headers) == 1


def _column_names(settings: Settings, label: str | None) -> list[str]:
    if settings.columns:
        return names_in(settings.columns)
    source = settings.data_dir or settings.test_data
    if source is None:
        raise FedsketchError("a server with no --data-dir needs --columns, the names of the inputs")
    known = [name for name in (label, settings.client_column, settings.person_column) if name]
    headers = [column_names(file, known, settings.encoding) for file in files_in(source, SUFFIXES)]
    names = max(headers, key=len, default=[])  # a file that lacks one of these is refused when it is read
    if not known and looks_like_a_row(names, headers):
        raise FedsketchError(
            f"the first line of {source} holds a number or a date, so it may be a row, and a header is published: "
            "add one, or confirm it with --columns or --label"
        )
    return names


def _declared(settings: Settings) -> dict[str, Any]:
    if not settings.label and (settings.rounds != 0 or settings.classes):
        raise FedsketchError("task csv needs --label, the column to predict")
    names = _column_names(settings, settings.label)
    roles = (settings.label, settings.client_column, settings.person_column, *matching(names, settings, "ignore"))
    inputs = [name for name in names if key(name) not in {key(role) for role in roles if role}]
    categorical = [name for name in matching(names, settings, "categorical") if name in inputs]
    classes = names_in(settings.classes) or None
    return {"label": settings.label or "", "classes": classes, "inputs": inputs, "categorical": categorical}


def header_for(request: Request) -> Header:
    """The one that the run has stored or sent, or else the one that the settings and the files' first lines give."""
    if stored := schemas.stored(request, Header, schemas.HEADER):
        return stored
    return schemas.checked(Header, _declared(request.settings), "the table")
