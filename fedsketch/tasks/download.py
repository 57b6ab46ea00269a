"""Checksummed downloads into the user's cache."""

import gzip
import hashlib
import http.client
import os
import secrets
import sys
import urllib.request
import zlib
from pathlib import Path

import platformdirs

from fedsketch.errors import FedsketchError

ADVICE = "give --data-dir"


def cache_folder() -> Path:
    return platformdirs.user_cache_path("fedsketch")


def store(path: Path, data: bytes) -> Path:
    """Other processes find the file whole, or not at all."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")  # containers share process ids
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cached(name: str, url: str, sha256: str, largest: int, advice: str = ADVICE, unzip: bool = False) -> Path:
    """The cache's file `name`, fetched if it is absent. The checksum and `largest` are of the unzipped bytes."""
    path = cache_folder() / name
    if path.exists():
        return path
    print(f"Downloading {url}", file=sys.stderr)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=30) as response:
            data = (gzip.open(response) if unzip else response).read(largest)  # noqa: SIM115
        if hashlib.sha256(data).hexdigest() != sha256:
            raise FedsketchError(f"the download of {url} does not match its checksum")
        return store(path, data)
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise FedsketchError(f"cannot download {url} ({error}): {advice}") from None
