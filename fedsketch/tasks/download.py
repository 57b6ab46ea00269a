"""Checksummed downloads into the user's cache."""

import gzip
import hashlib
import http.client
import os
import sys
import urllib.request
import zlib
from pathlib import Path

import platformdirs

from fedsketch.errors import FedsketchError

ADVICE = "give --data-dir"


def cached(name: str, url: str, sha256: str, largest: int, advice: str = ADVICE, unzip: bool = False) -> Path:
    """The cache's file `name`, fetched if it is absent. The checksum and `largest` are of the unzipped bytes."""
    path = platformdirs.user_cache_path("fedsketch") / name
    if path.exists():
        return path
    print(f"Downloading {url}", file=sys.stderr)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=30) as response:
            data = (gzip.open(response) if unzip else response).read(largest)  # noqa: SIM115
        if hashlib.sha256(data).hexdigest() != sha256:
            raise FedsketchError(f"the download of {url} does not match its checksum")
        partial.write_bytes(data)
        return partial.replace(path)
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise FedsketchError(f"cannot download {url} ({error}): {advice}") from None
