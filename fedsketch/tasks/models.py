"""The built-in networks. Tanh and per-example norms keep activations bounded, which suits clipped gradients."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fedsketch.tasks import scatter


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


def cnn() -> nn.Module:
    """Tramer and Boneh's (2021)."""
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=8, stride=2, padding=2),
        nn.Tanh(),
        _MaxPool(2, stride=1),
        nn.Conv2d(16, 32, kernel_size=4, stride=2),
        nn.Tanh(),
        _MaxPool(2, stride=1),
        nn.Flatten(),
        nn.Linear(4 * 4 * 32, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )


def _drawn(layer: nn.Conv2d | nn.Linear, deviation: float) -> nn.Module:
    nn.init.normal_(layer.weight, std=deviation)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def wide_cnn() -> nn.Module:
    """A norm follows each hidden layer, so its weights can start about as large as the noise that they will gather."""
    return nn.Sequential(
        _drawn(nn.Conv2d(1, 32, kernel_size=5, stride=2, padding=2), 0.2),
        _MaxPool(2),
        nn.ReLU(),
        nn.LayerNorm([32, 7, 7], elementwise_affine=False),
        _drawn(nn.Conv2d(32, 64, kernel_size=3), 0.1),
        nn.ReLU(),
        nn.Flatten(),
        nn.LayerNorm(5 * 5 * 64, elementwise_affine=False),
        _drawn(nn.Linear(5 * 5 * 64, 320), 0.1),
        nn.LayerNorm(320, elementwise_affine=False),
        nn.Tanh(),
        _drawn(nn.Linear(320, 10), 0),
    )


def scatter_head() -> nn.Module:
    return _drawn(nn.Linear(scatter.WIDTH, 10), 0)


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def resnet9() -> nn.Module:
    """Page's ResNet-9 (2018), with GroupNorm in place of BatchNorm, which would mix examples."""

    def layer(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, kernel_size=3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.GroupNorm(16, outputs), nn.ReLU())

    return nn.Sequential(
        layer(3, 64),
        layer(64, 128),
        nn.MaxPool2d(2),
        _Residual(layer(128, 128), layer(128, 128)),
        layer(128, 256),
        nn.MaxPool2d(2),
        layer(256, 512),
        nn.MaxPool2d(2),
        _Residual(layer(512, 512), layer(512, 512)),
        nn.MaxPool2d(4),
        nn.Flatten(),
        nn.LayerNorm(512, elementwise_affine=False),
        nn.Linear(512, 10),
    )


_Builders = dict[str, Callable[[], nn.Module]]
_GREY: _Builders = {"mlp": partial(mlp, 784, 512), "cnn": cnn, "cnn-wide": wide_cnn, "scatter": scatter_head}
BUILDERS: dict[str, _Builders] = {
    "digits": {"mlp": digits_mlp},
    "fashion-mnist": _GREY,
    "mnist": _GREY,
    "cifar10": {"resnet9": resnet9},
}
