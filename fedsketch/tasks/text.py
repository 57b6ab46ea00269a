"""Task text: users' own text, with a file or a folder of files for each client."""

import unicodedata
from functools import partial
from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.tasks import language, schemas
from fedsketch.tasks.copies import warn_of_equal_files
from fedsketch.tasks.folders import by_name, data_files, entries, files_in, read_text
from fedsketch.tasks.request import Request
from fedsketch.tasks.roster import Roster

SUFFIXES = (".txt", ".md")


def load(request: Request) -> Task:
    chosen = language.choose(request, "utf-8")
    texts = partial(_texts, encoding=request.settings.encoding)
    roster = Roster[Path | None](request, _clients, lambda path: chosen.windows(texts(path) if path else []), None)
    path = schemas.test_path(request)
    return Task(test_data=chosen.test_windows(texts(path)) if path else None, **chosen.fields(), **roster.fields())


def _clients(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        return by_name(files_in(root, SUFFIXES))
    found = entries(root)
    for path in found:
        if not path.is_dir() and path.suffix.lower() not in SUFFIXES:
            raise FedsketchError(f"{path} is not a .txt or .md file: convert it, or move it away")
    warn_of_equal_files(filter(Path.is_file, found))
    return by_name(found)


def _texts(path: Path, encoding: str | None) -> list[str]:
    return [unicodedata.normalize("NFC", read_text(file, encoding)) for file in data_files(path, SUFFIXES)]
