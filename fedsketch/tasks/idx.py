"""The four IDX files in which MNIST and Fashion-MNIST come."""

import gzip
import hashlib
import math
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.tasks import download

_LARGEST_FILE = 48_000_000


def scale(pixels: Tensor) -> Tensor:
    """From 0..255 to -0.5..2. The range is fixed: statistics of the examples would be a release."""
    return pixels.div_(102).sub_(0.5).unsqueeze(1)


def load(folder: Path, cached: bool = False) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training set and the test set. Only `cached` pictures are mapped, as a user's files may change in a run."""
    if not folder.is_dir():
        raise FedsketchError(f"the data folder {folder} does not exist")
    parts = []
    for prefix in ("train", "t10k"):
        images = _read(folder, f"{prefix}-images-idx3-ubyte", (28, 28), mapped=cached)
        labels = _read(folder, f"{prefix}-labels-idx1-ubyte", ())
        if len(images) != len(labels) or not len(labels) or labels.max() > 9:
            raise FedsketchError(f"the {prefix} files in {folder} do not hold a label from 0 to 9 for each image")
        parts.append((images, labels))
    return parts


def _read(folder: Path, name: str, item: tuple[int, ...], mapped: bool = False) -> np.ndarray:
    packed, plain = folder / f"{name}.gz", folder / name
    path = plain if plain.is_file() else packed
    if not path.is_file():
        raise FedsketchError(f"the data folder {folder} holds neither {packed.name} nor {name}")
    try:
        stored = np.memmap(path, mode="r").data if mapped else path.read_bytes()
        data = stored if path is plain else gzip.decompress(stored)
        magic, count, *sides = struct.unpack_from(f">{2 + len(item)}I", data)
    except (OSError, EOFError, ValueError, zlib.error, struct.error) as error:
        raise FedsketchError(f"cannot read {path}: {error}") from None
    values = np.frombuffer(data, np.uint8, offset=4 * (2 + len(item)))
    if (magic, tuple(sides), len(values)) != (0x801 + len(item), item, count * math.prod(item)):
        raise FedsketchError(f"{path} is not a whole IDX file of 28 x 28 images or their labels")
    return values.reshape(count, *item)


def is_copy(folder: Path, checksums: Mapping[str, str]) -> bool:
    """Whether `folder` holds the published files, packed or not."""

    def checksum(name: str) -> str:
        with (folder / name).open("rb") if (folder / name).is_file() else gzip.open(folder / f"{name}.gz") as file:
            return hashlib.sha256(file.read(_LARGEST_FILE)).hexdigest()

    try:
        return bool(checksums) and all(checksum(name) == published for name, published in checksums.items())
    except (OSError, EOFError, zlib.error):
        return False


def unpacked(task: str, folder: Path, checksums: Mapping[str, str]) -> Path:
    """The cache's copy of the published files that `folder` holds packed, which is read sooner, or else `folder`."""
    try:
        cache = download.cache_folder() / task
        for name in (name for name in checksums if not (cache / name).exists()):
            cache.mkdir(parents=True, exist_ok=True)
            data = gzip.decompress((folder / f"{name}.gz").read_bytes())
            if hashlib.sha256(data).hexdigest() != checksums[name]:
                return folder
            download.store(cache / name, data)
    except (OSError, EOFError, RuntimeError, zlib.error):  # RuntimeError: the user has no home folder
        return folder
    return cache


def downloaded(task: str, url: str, checksums: Mapping[str, str], advice: str = download.ADVICE) -> Path:
    """The cache's folder for the task. Checksums are of the uncompressed files, as distributors compress them anew."""
    paths = [
        download.cached(f"{task}/{name}", f"{url}/{name}.gz", checksum, _LARGEST_FILE, advice, unzip=True)
        for name, checksum in checksums.items()
    ]
    return paths[0].parent
