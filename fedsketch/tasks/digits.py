"""The 1,797 handwritten digits of 8 x 8 pixels that scikit-learn bundles (Alpaydin and Kaynak, UCI)."""

import importlib.util
from pathlib import Path

import numpy as np
from torch import Tensor

from fedsketch.errors import FedsketchError

_TEST_SIZE = 360


def scale(pixels: Tensor) -> Tensor:
    """From 0..16 to -1..3. The range is fixed: statistics of the examples would be a release."""
    return pixels / 4 - 1


def _read() -> tuple[np.ndarray, np.ndarray]:
    """From scikit-learn's own file if that is in its usual place, since importing the package takes a second."""
    package = importlib.util.find_spec("sklearn")
    if package and package.origin and (path := Path(package.origin).parent / "datasets/data/digits.csv.gz").is_file():
        rows = np.loadtxt(path, delimiter=",")
        return rows[:, :-1], rows[:, -1].astype(int)
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


def load(folder: Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training set and the test set, split the same way for every seed."""
    if folder is not None:
        raise FedsketchError(f"task digits comes with scikit-learn and reads no data folder, but got {folder}")
    images, labels = _read()
    test, train = np.split(np.random.RandomState(0).permutation(len(labels)), [_TEST_SIZE])
    return [(images[part], labels[part]) for part in (train, test)]
