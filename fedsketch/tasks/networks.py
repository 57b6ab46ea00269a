"""Small networks for users' own files and for text, sized by the schema."""

import torch.nn.functional as F
from torch import Tensor, nn


def linear(inputs: int, outputs: int) -> nn.Linear:
    """A short, noisy run cannot undo a random head, so it starts at zero."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), linear(64, outputs))


def cnn(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, 16, kernel_size=5, stride=2, padding=2),
        nn.Tanh(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        linear(32 * 4 * 4, classes),
    )


class CharacterCNN(nn.Module):
    """Predicts each character from the six before it."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 32)
        self.context = nn.Conv1d(32, 256, kernel_size=6)
        self.head = linear(256, vocabulary)

    def forward(self, codes: Tensor) -> Tensor:
        return self.head(self.context(F.pad(self.embedding(codes).mT, (5, 0))).relu().mT)


class CharacterLSTM(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 32)
        self.context = nn.LSTM(32, 128, batch_first=True)
        self.head = linear(128, vocabulary)

    def forward(self, codes: Tensor) -> Tensor:
        return self.head(self.context(self.embedding(codes))[0])


FOR_TABLES = {"linear": linear, "mlp": mlp}
FOR_CHARACTERS = {"cnn": CharacterCNN, "lstm": CharacterLSTM}
