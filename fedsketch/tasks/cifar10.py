"""CIFAR-10 (Krizhevsky, Nair and Hinton, University of Toronto): 60,000 colour images of 32 x 32.

Only the binary version is read. The Python version is pickled, and unpickling a file can run any code.
"""

import tarfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.tasks import download

ARCHIVE, FOLDER = "cifar-10-binary.tar.gz", "cifar-10-batches-bin"
URL = f"https://www.cs.toronto.edu/~kriz/{ARCHIVE}"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_LARGEST_ARCHIVE = 171_000_000
_TRAIN, _TEST = [f"data_batch_{number}.bin" for number in range(1, 6)], ["test_batch.bin"]
_PICKLED = ("cifar-10-python.tar.gz", "cifar-10-batches-py", "data_batch_1")
_RECORD = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes
_LARGEST_FILE = 10_000 * _RECORD


def scale(pixels: Tensor) -> Tensor:
    """From 0..255 to -2..2. The range is fixed: statistics of the examples would be a release."""
    return pixels.div_(63.75).sub_(2)


def load(folder: Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training set and the test set. `folder`, if given, is the archive or its unpacked folder, or holds one."""
    source = download.cached(ARCHIVE, URL, SHA256, _LARGEST_ARCHIVE) if folder is None else _find(folder)
    try:
        files = _unpack(source) if source.is_file() else {n: (source / n).read_bytes() for n in _TRAIN + _TEST}
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise FedsketchError(f"cannot read {source}: {error}") from None
    parts = [np.concatenate([_records(files, name, source) for name in names]) for names in (_TRAIN, _TEST)]
    return [(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]) for records in parts]


def _find(folder: Path) -> Path:
    if not folder.exists():
        raise FedsketchError(f"the data folder {folder} does not exist")
    for place in (folder, folder / FOLDER):
        if (place / _TRAIN[0]).is_file():
            return place
    if (folder / ARCHIVE).is_file():
        return folder / ARCHIVE
    if folder.name in _PICKLED or any((folder / name).exists() for name in _PICKLED):
        raise FedsketchError(f"{folder} has the Python version of CIFAR-10, whose pickles are never loaded: use {URL}")
    if not folder.is_file():
        raise FedsketchError(f"the data folder {folder} holds neither {FOLDER} nor {ARCHIVE}: get {URL}")
    return folder


def _unpack(path: Path) -> dict[str, bytes]:
    """Into memory, so that no name in the archive becomes a path."""
    files = {}
    with tarfile.open(path, "r:gz") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in _TRAIN + _TEST and member.isfile() and (stream := archive.extractfile(member)):
                files[name] = stream.read(_LARGEST_FILE + 1)
    return files


def _records(files: dict[str, bytes], name: str, source: Path) -> np.ndarray:
    if name not in files:
        raise FedsketchError(f"{source} holds no {name}: use the binary version, {URL}")
    values = np.frombuffer(files[name], np.uint8)
    if not 0 < len(values) <= _LARGEST_FILE or len(values) % _RECORD or values[::_RECORD].max() > 9:
        raise FedsketchError(f"{name} in {source} is not a whole batch of up to 10,000 labelled CIFAR-10 images")
    return values.reshape(-1, _RECORD)
