"""Warns a site's operator of files that are there twice, since an example that counts twice is protected less."""

import contextlib
import hashlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

_COPY = re.compile(r"(?:copy of )?(.*?)(?:(?: -)? (?:copy|kopie|copie|copia)(?: \d+)?)?(?: ?\(\d+\))?", re.DOTALL)
_HEAD = 2**16
_OUTCOME = "each example in both counts twice and is protected less, so remove one"


def warn_of_copied_names(named: Mapping[str, Path]) -> None:
    """`north (1)` and `north - copy` beside `north` are copies, even if one was edited since."""
    for name, path in named.items():
        if (match := _COPY.fullmatch(name)) and match[1] != name and match[1] in named:
            warnings.warn(f"{path} is named like a copy of {named[match[1]]}: if it is one, {_OUTCOME}", stacklevel=1)


def warn_of_equal_files(files: Iterable[Path]) -> None:
    """Only files that agree in their size and first bytes are read to their end. Whoever reads them reports errors."""
    with contextlib.suppress(OSError):
        sized, equal = defaultdict(list), []
        for file in files:
            sized[file.stat().st_size].append(file)
        for group in sized.values():
            equal += [same for alike in _equal(group, _HEAD) for same in _equal(alike, None)]
        if equal := [same for same in equal if not _is_only_a_header(same[0])]:
            more = sum(len(same) - 1 for same in equal) - 1
            also = f", and {more} more files are copies" if more else ""
            warnings.warn(f"{equal[0][0]} and {equal[0][1]} have the same content{also}: {_OUTCOME}", stacklevel=1)


def _equal(files: list[Path], length: int | None) -> list[list[Path]]:
    """The groups of files that agree in their first `length` bytes, or in all."""
    groups = defaultdict(list)
    for path in files if len(files) > 1 else ():
        with path.open("rb") as file:
            digest = hashlib.sha256(file.read(length)) if length else hashlib.file_digest(file, "sha256")
        groups[digest.digest()].append(path)
    return [group for group in groups.values() if len(group) > 1]


def _is_only_a_header(path: Path) -> bool:
    """Clients without examples have equal files."""
    with path.open("rb") as file:
        return len(file.read(_HEAD).strip().splitlines()) <= (path.suffix.lower() in (".csv", ".tsv"))
