"""The built-in networks. Tanh keeps activations bounded, which suits clipped gradients."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


def mlp(inputs: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 10))


def digits_mlp() -> nn.Module:
    """A short, noisy run cannot undo a random head, so it starts at zero, over livelier features."""
    model = mlp(64, 256)
    nn.init.uniform_(model.get_parameter("1.weight"), -0.25, 0.25)
    nn.init.zeros_(model.get_parameter("3.weight"))
    return model


class _MaxPool(nn.MaxPool2d):
    """Torch vectorises pooling on the CPU only for channels-last images."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.contiguous(memory_format=torch.channels_last))


def cnn(first: int, second: int, hidden: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, first, kernel_size=8, stride=2, padding=2),
        nn.Tanh(),
        _MaxPool(2, stride=1),
        nn.Conv2d(first, second, kernel_size=4, stride=2),
        nn.Tanh(),
        _MaxPool(2, stride=1),
        nn.Flatten(),
        nn.Linear(4 * 4 * second, hidden),
        nn.Tanh(),
        nn.Linear(hidden, 10),
    )


BUILDERS: dict[str, dict[str, Callable[[], nn.Module]]] = {
    "digits": {"mlp": digits_mlp},
    "fashion-mnist": {
        "mlp": partial(mlp, 784, 512),
        "cnn": partial(cnn, 16, 32, 32),
        "cnn-wide": partial(cnn, 32, 64, 512),
    },
}
