"""The vectors that the sketch experiments run on."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.tasks import digits, fashion_mnist, models

SYNTHETIC = "heavy-tailed"
SOURCES = [SYNTHETIC, *(f"{task}/{model}" for task, builders in models.BUILDERS.items() for model in builders)]
_DATA = {"digits": digits, "fashion-mnist": fashion_mnist}
_BATCH = 64


def heavy_tailed(size: int) -> Tensor:
    """Normal values, each with a log-normal scale of its own."""
    return torch.randn(size).mul_(torch.randn(size).mul_(2).exp_())


def synthetic_workers(size: int, workers: int) -> list[Tensor]:
    """Workers share a heavy-tailed vector, and each adds one of its own at half that scale."""
    shared = heavy_tailed(size)
    return [heavy_tailed(size).mul_(0.5).add_(shared) for _ in range(workers)]


def gradients(source: str, workers: int, steps: int, data_dir: Path | None) -> list[Tensor]:
    """Each worker's gradient on a batch of its own, after `steps` of plain SGD on a built-in model."""
    task, name = source.split("/")
    (images, labels), _ = _DATA[task].load(data_dir if task == "fashion-mnist" else None)
    model = models.BUILDERS[task][name]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def gradient() -> Tensor:
        batch = torch.randint(len(labels), (_BATCH,)).numpy()
        inputs = _DATA[task].scale(torch.tensor(images[batch], dtype=torch.float32))
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), torch.tensor(labels[batch], dtype=torch.int64)).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    for _ in range(steps):
        gradient()
        optimizer.step()
    return [gradient() for _ in range(workers)]
