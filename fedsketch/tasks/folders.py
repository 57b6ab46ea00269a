"""Users' own files: which ones count, which client each belongs to, and which clients this process holds."""

import contextlib
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TextIO, TypeVar

from fedsketch.clipping.batches import Batch, size_of
from fedsketch.errors import FedsketchError
from fedsketch.tasks.request import Request

Source = TypeVar("Source")
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "icon\r")


def key(name: str) -> str:
    """Names that differ only in letter case, spacing or the encoding of accents are one name."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def entries(folder: Path) -> list[Path]:
    """All but hidden files, lock files and backups."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise FedsketchError(f"cannot read the folder {folder}: {error.strerror}") from None
    return [
        path
        for path in paths
        if not (path.name.startswith((".", "~$")) or path.name.endswith("~") or path.name.lower() in _CLUTTER)
    ]


def files_in(path: Path, suffixes: Collection[str]) -> list[Path]:
    """A file, or a folder's files. Others are refused, since skipping one would lose its examples unseen."""
    if not path.exists():
        raise FedsketchError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    found = entries(path)
    for file in found:
        if file.is_dir() or file.suffix.lower() not in suffixes:
            raise FedsketchError(f"{file} is not a {' or '.join(suffixes)} file: convert it, or move it away")
    return found


def name_of(path: Path) -> str:
    return key(path.resolve().name if path.name in ("", "..") else path.name if path.is_dir() else path.stem)


def by_name(paths: Iterable[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in paths:
        name = name_of(path)
        if named.setdefault(name, path) != path:
            raise FedsketchError(f"{named[name]} and {path} both have the name {name!r}")
    return named


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Opens a file of UTF-8 or of the declared encoding, past any byte-order mark. Every line ending reads as one."""
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeError:
        raise not_text(path, encoding) from None
    except OSError as error:
        raise FedsketchError(f"cannot read {path}: {error.strerror}") from None


def not_text(path: Path, encoding: str | None) -> FedsketchError:
    if encoding:
        return FedsketchError(f"{path} is not text in the declared encoding, {encoding}")
    return FedsketchError(
        f"{path} is not UTF-8 text, but perhaps Windows-1252 or UTF-16: save it as UTF-8 ('CSV UTF-8' in Excel), "
        "or for a table or text give --encoding cp1252 or --encoding utf-16"
    )


def read_text(path: Path, encoding: str | None = None) -> str:
    with open_text(path, encoding) as file:
        text = file.read()
    if "\0" in text:
        raise not_text(path, encoding)
    return text


class Roster(Generic[Source]):
    """Numbers the clients that `find` sees in the data folder by name, and reads one when it is asked for.

    Whether a client has examples changes nothing here: a node whose folder holds nothing is one client with none.
    """

    def __init__(
        self,
        request: Request,
        find: Callable[[Path], Mapping[str, Source]],
        read: Callable[[Source], Batch],
        nothing: Source,
        count: Callable[[Source], int] | None = None,
    ) -> None:
        """`nothing` is the source of a client without examples."""
        settings, self._read = request.settings, read
        counts = settings.unit == "example" and not (settings.examples or request.node)  # for the server's sample rate
        if settings.data_dir is None and (request.node or counts or not settings.clients):
            raise FedsketchError(
                f"task {settings.task} needs --data-dir; only a server can do without, given --clients and --examples"
            )
        found = sorted(find(settings.data_dir).items()) if settings.data_dir else []
        if settings.data_dir and not found:
            if request.node is None:
                raise FedsketchError(f"{settings.data_dir} holds no client's data")
            warnings.warn(f"{settings.data_dir} holds no data, and takes part as a client with none", stacklevel=1)
            found = [(name_of(settings.data_dir), nothing)]
        self.clients = settings.clients or len(found)
        numbers = range(len(found))
        if settings.data_dir and (len(found) != self.clients or not request.may_hold_all):
            if request.node is None:
                raise FedsketchError(f"clients is {self.clients}, but {settings.data_dir} holds {len(found)}")
            numbers = range(request.node[0], self.clients, request.node[1])
            if len(found) != len(numbers):
                raise FedsketchError(
                    f"{settings.data_dir} holds {len(found)} clients, but must hold this node's {len(numbers)}, "
                    f"or all {self.clients} if its own settings give that number as clients"
                )
        self._held = dict(zip(numbers, found, strict=True))
        count = count or (lambda source: size_of(read(source)))
        self.examples = sum(count(source) for _, source in found) if counts else settings.examples or 0
        if counts and self.examples == 0:
            raise FedsketchError(f"{settings.data_dir} holds no examples")

    def name(self, client: int) -> str:
        return self._entry(client)[0]

    def data(self, client: int) -> Batch:
        return self._read(self._entry(client)[1])

    def fields(self) -> dict[str, Any]:
        """The part of a Task that concerns its clients."""
        return {
            "clients": self.clients,
            "train_size": self.examples,
            "client_data": self.data,
            "client_name": self.name,
        }

    def _entry(self, client: int) -> tuple[str, Source]:
        if client not in self._held:
            raise FedsketchError(f"the data of client {client} is not here: give --data-dir")
        return self._held[client]
