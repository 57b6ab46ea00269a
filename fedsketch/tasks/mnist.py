"""MNIST (LeCun, Cortes and Burges): 70,000 handwritten digits of 28 x 28, in the files that Fashion-MNIST copies."""

from pathlib import Path

import numpy as np

from fedsketch.errors import FedsketchError
from fedsketch.tasks import fashion_mnist

# Of the uncompressed files. They tell the public images from others in the same format.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
}

scale = fashion_mnist.scale


def load(folder: Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training set and the test set."""
    if folder is None:
        names = ", ".join(f"{name}.gz" for name in fashion_mnist.SHA256)
        raise FedsketchError(f"task mnist needs --data-dir, a folder that holds MNIST's {names}")
    return fashion_mnist.load(folder)
