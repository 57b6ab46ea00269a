"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence): 70,000 images of 28 x 28."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.tasks import download

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Of the uncompressed files, because distributors compress them anew.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_LARGEST_FILE = 48_000_000


def scale(pixels: Tensor) -> Tensor:
    """From 0..255 to -0.5..2. The range is fixed: statistics of the examples would be a release."""
    return pixels.div_(102).sub_(0.5).unsqueeze(1)


def load(folder: Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training set and the test set: from `folder`, else from Debian's package, else downloaded."""
    if folder is None:
        folder = DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else _download()
    elif not folder.is_dir():
        raise FedsketchError(f"the data folder {folder} does not exist")
    parts = []
    for prefix in ("train", "t10k"):
        images = _read(folder, f"{prefix}-images-idx3-ubyte", (28, 28))
        labels = _read(folder, f"{prefix}-labels-idx1-ubyte", ())
        if len(images) != len(labels) or not len(labels) or labels.max() > 9:
            raise FedsketchError(f"the {prefix} files in {folder} do not hold a label from 0 to 9 for each image")
        parts.append((images, labels))
    return parts


def _read(folder: Path, name: str, item: tuple[int, ...]) -> np.ndarray:
    packed, plain = folder / f"{name}.gz", folder / name
    path = plain if plain.is_file() else packed
    if not path.is_file():
        raise FedsketchError(f"the data folder {folder} holds neither {packed.name} nor {name}")
    try:
        data = path.read_bytes() if path is plain else gzip.decompress(path.read_bytes())
        magic, count, *sides = struct.unpack_from(f">{2 + len(item)}I", data)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise FedsketchError(f"cannot read {path}: {error}") from None
    values = np.frombuffer(data, np.uint8, offset=4 * (2 + len(item)))
    if (magic, tuple(sides), len(values)) != (0x801 + len(item), item, count * math.prod(item)):
        raise FedsketchError(f"{path} is not a whole IDX file of 28 x 28 images or their labels")
    return values.reshape(count, *item)


def _download() -> Path:
    advice = "give --data-dir, or install Debian's dataset-fashion-mnist"
    paths = [
        download.cached(f"fashion-mnist/{name}", f"{URL}/{name}.gz", checksum, _LARGEST_FILE, advice, unzip=True)
        for name, checksum in SHA256.items()
    ]
    return paths[0].parent
