"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence): 70,000 images of 28 x 28."""

from pathlib import Path

import numpy as np

from fedsketch.tasks import idx

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_ADVICE = "give --data-dir, or install Debian's dataset-fashion-mnist"

scale = idx.scale


def usual_folder() -> Path:
    """With the files of Debian's package, or else downloaded ones."""
    if DEBIAN_FOLDER.is_dir():
        return idx.unpacked("fashion-mnist", DEBIAN_FOLDER, SHA256)
    return idx.downloaded("fashion-mnist", URL, SHA256, _ADVICE)


def load(folder: Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training set and the test set."""
    return idx.load(folder or usual_folder(), cached=not folder)
