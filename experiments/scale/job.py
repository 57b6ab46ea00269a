"""The job that every contender runs. It needs only torch and NumPy, so that a peer may have its own environment."""

import functools
import json
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLIENTS, COHORT, EXAMPLES = 1000, 50, 60
BATCH, LOCAL_LR = 10, 0.05  # for one local epoch
STEPS = EXAMPLES // BATCH
CLIP_NORM, NOISE_MULTIPLIER = 0.3, 1.0  # the norm is that of a client's move
SCORE_EVERY = 10  # rounds, as in a default run of the local engine


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 512), nn.Tanh(), nn.Linear(512, 10))


def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


class Data:
    """The tensors that `save` left in a folder, which processes share."""

    _NAMES = ("images", "labels", "test_images", "test_labels")

    def __init__(self, folder: Path) -> None:
        tensors = [torch.from_numpy(np.load(folder / f"{name}.npy", mmap_mode="c")) for name in self._NAMES]
        self.images, self.labels, self.test_images, self.test_labels = tensors
        for x in tensors:
            x.sum()  # reads it into memory

    @classmethod
    def save(cls, folder: Path, *tensors: Tensor) -> None:
        for name, x in zip(cls._NAMES, tensors, strict=True):
            np.save(folder / f"{name}.npy", x.numpy())

    def of(self, client: int) -> tuple[Tensor, Tensor]:
        """A view. Clients beyond the end of the data hold the same examples as earlier ones."""
        first = client % (len(self.labels) // EXAMPLES) * EXAMPLES
        return self.images[first : first + EXAMPLES], self.labels[first : first + EXAMPLES]

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        pairs = zip(self.test_images.split(1024), self.test_labels.split(1024), strict=True)
        return sum(int((model(x).argmax(1) == y).sum()) for x, y in pairs) / len(self.test_labels)


data_in = functools.cache(Data)


class Log:
    """What a contender hands back: when each round ended, and the test accuracy of some."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.accuracies: list[float] = []

    def round_done(self, model: nn.Module, data: Data) -> None:
        if (len(self.ends) + 1) % SCORE_EVERY == 0:
            self.accuracies.append(data.accuracy(model))
        self.ends.append(time.time())

    def save(self, folder: Path, **more: object) -> None:
        (folder / "log.json").write_text(json.dumps(vars(self) | more))
