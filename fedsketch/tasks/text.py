"""Task text: users' own text, with a file or a folder of files for each client."""

import unicodedata
from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.tasks import language, schemas
from fedsketch.tasks.folders import Roster, by_name, entries, files_in, read_text
from fedsketch.tasks.request import Request

_SUFFIXES = (".txt", ".md")


def load(request: Request) -> Task:
    chosen = language.choose(request, "utf-8")
    roster = Roster[Path | None](request, _clients, lambda path: chosen.windows(_texts(path) if path else []), None)
    path = schemas.test_path(request)
    return Task(test_data=chosen.test_windows(_texts(path)) if path else None, **chosen.fields(), **roster.fields())


def _clients(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        return by_name(files_in(root, _SUFFIXES))
    found = entries(root)
    for path in found:
        if not path.is_dir() and path.suffix.lower() not in _SUFFIXES:
            raise FedsketchError(f"{path} is not a .txt or .md file: convert it, or move it away")
    return by_name(found)


def _texts(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", read_text(file)) for file in files_in(path, _SUFFIXES)]
