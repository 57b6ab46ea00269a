"""Users' own files: which ones count, which client each belongs to, and how their text is opened."""

import codecs
import contextlib
import os
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from fedsketch.errors import FedsketchError
from fedsketch.tasks.copies import warn_of_copied_names, warn_of_equal_files

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "icon\r")


def key(name: str) -> str:
    """Names that differ only in letter case, spacing or the encoding of accents are one name."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def require_usable(path: Path) -> None:
    """Refuses a name that cannot be stored with a run, or that the system will not look up."""
    _require_utf8(path)
    try:
        with contextlib.suppress(FileNotFoundError):
            path.stat()
    except (OSError, ValueError) as error:
        raise FedsketchError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _require_utf8(path: Path) -> None:
    if (shown := os.fsencode(path).decode(errors="backslashreplace")) != str(path):
        raise FedsketchError(f"the name {shown} is not UTF-8: rename it")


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


def data_files(path: Path, suffixes: Collection[str]) -> list[Path]:
    """`files_in`, with a warning if two are equal."""
    warn_of_equal_files(files := files_in(path, suffixes))
    return files


def name_of(path: Path) -> str:
    _require_utf8(path)
    return key(path.resolve().name if path.name in ("", "..") else path.name if path.is_dir() else path.stem)


def by_name(paths: Iterable[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in paths:
        name = name_of(path)
        if named.setdefault(name, path) != path:
            raise FedsketchError(f"{named[name]} and {path} both have the name {name!r}")
    warn_of_copied_names(named)
    return named


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Opens a file of UTF-8 or of the declared encoding, past any byte-order mark. Every line ending reads as one."""
    try:
        with path.open(encoding=_codec(encoding)) as file:
            if not file.encoding.startswith("utf-8") and _looks_like_utf8(path):
                warnings.warn(f"{path} looks like UTF-8, but is read as the declared {encoding}", stacklevel=1)
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeError:
        raise not_text(path, encoding) from None
    except OSError as error:
        raise FedsketchError(f"cannot read {path}: {error.strerror}") from None


def _looks_like_utf8(path: Path) -> bool:
    """Text in another encoding hardly ever has only such bytes beyond ASCII as UTF-8 allows."""
    with path.open("rb") as file:
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(file.read(2**16))
    return not text.isascii() and "\ufffd" not in text and "\0" not in text


def _codec(encoding: str | None) -> str:
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise FedsketchError(f"there is no encoding {encoding}: use one such as utf-8, cp1252 or utf-16") from None
    return codecs.lookup(encoding or "utf-8").name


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
