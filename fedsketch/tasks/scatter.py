"""Fixed scattering features of 28 x 28 images (Bruna and Mallat 2013), after Tramer and Boneh (2021).

An image's features depend on that image alone, so they cost no privacy, and are computed once.
"""

import functools
import hashlib
import struct
from collections.abc import Collection
from pathlib import Path

import numpy as np
import platformdirs
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor, nn
from tqdm import tqdm

from fedsketch.errors import FedsketchError
from fedsketch.tasks.request import optional

WIDTH = 81 * 7 * 7
_BATCH = 512
_VERSION = 2  # of the cache: it changes whenever `transform` does


@functools.cache
def _scattering() -> nn.Module:
    # `kymatio.torch` also imports the 3D transform, which needs a function that SciPy 1.17 removed.
    frontend = optional("kymatio.scattering2d.frontend.torch_frontend", "scatter")
    return frontend.ScatteringTorch2D(J=2, shape=(28, 28), L=8)


def transform(pixels: Tensor) -> Tensor:
    """(examples, 28, 28) from 0 to 255 -> (examples, WIDTH)"""
    return _normalise(_scattering()(pixels / 255))


def _normalise(coefficients: Tensor) -> Tensor:
    """Spends an example's clipped norm on what tells classes apart.

    The root evens out contrast, the large `eps` leaves faint channels faint, and most of what all the channels
    share at a position is taken away.
    """
    x = F.group_norm(coefficients.abs().sqrt(), 27, eps=2e-3)
    return F.layer_norm((x - 0.7 * x.mean(1, keepdim=True)).flatten(1), [WIDTH])


class Features:
    """The features of `images`, by index, held in half precision: 8 kB an image.

    If the images' IDX file has one of the `public` checksums, all are computed on first use and kept in the user's
    cache folder. Otherwise each is computed when it is first asked for, and never reaches the disk.
    """

    def __init__(self, images: np.ndarray, public: Collection[str]) -> None:
        checksum = hashlib.sha256(struct.pack(">4I", 0x803, *images.shape) + images.tobytes()).hexdigest()
        self._images, self._name = images, checksum if checksum in public else None
        self._values = np.empty((len(images), WIDTH), np.float16)  # a page takes no memory until it is written
        self._known = np.zeros(len(images), bool)

    def __getitem__(self, index: np.ndarray) -> Tensor:
        if self._name and not self._known.all():
            self._use_cache()
        self._compute(index)
        return torch.from_numpy(self._values[index]).float()

    def _compute(self, index: np.ndarray) -> None:
        missing = index[~self._known[index]]
        for start in tqdm(range(0, len(missing), _BATCH), "Scattering", leave=False, disable=None, delay=2):
            rows = missing[start : start + _BATCH]
            self._values[rows] = transform(torch.from_numpy(self._images[rows])).half().numpy()
        self._known[missing] = True

    def _use_cache(self) -> None:
        path = platformdirs.user_cache_path("fedsketch") / f"scatter-{_VERSION}" / f"{self._name}.npy"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):  # one process computes, and the others wait for it
                if not path.exists():
                    self._store(path)
            self._values = np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise FedsketchError(f"cannot use the cached features in {path}: {error}") from None
        self._known[:] = True

    def _store(self, path: Path) -> None:
        self._compute(np.arange(len(self._images)))
        partial = path.with_suffix(".partial.npy")
        np.save(partial, self._values)
        partial.replace(path)
