"""The last layer of a classifier: a linear one, on features that are centred, whitened and of about unit norm."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, tensors_of
from fedsketch.tasks.pretrained.encoders import Encoder

_MOST_DIRECTIONS = 64
_SCORED_AT_ONCE = 32
_CONSTANT = 0.2  # the input that stands for the bias
# Where no stage sets the gain: the head then moves fast enough at a step that the network below it can bear.
GAIN, GAIN_OVER_ADAPTERS = 256.0, 64.0


class Head(nn.Module):
    """Until the stages have set its buffers, it only divides the features by `radius`, their usual norm."""

    units: Tensor
    radius: Tensor
    centre: Tensor
    directions: Tensor  # the features' strongest, one in each row
    cuts: Tensor  # the share of each that whitening takes away
    gain: Tensor  # multiplies the logits, and so the effect of a step
    loss_scale: Tensor

    def __init__(self, width: int, classes: int, radius: float, gain: float = GAIN) -> None:
        super().__init__()
        self.linear = nn.Linear(width + 1, classes, bias=False)
        nn.init.zeros_(self.linear.weight)
        rank = min(math.ceil(width / 2), _MOST_DIRECTIONS)
        for name, value in {"units": 1.0, "radius": radius, "gain": gain, "loss_scale": 1 / gain}.items():
            self.register_buffer(name, torch.tensor(value))
        for name, shape in {"centre": (width,), "directions": (rank, width), "cuts": (rank,)}.items():
            self.register_buffer(name, torch.zeros(shape))

    def forward(self, features: Tensor) -> Tensor:
        x = (features - self.centre) / self.radius
        x = x - (x @ self.directions.T * self.cuts) @ self.directions
        return self.linear(F.pad(x, (0, 1), value=_CONSTANT)) * self.gain

    def as_linear(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias, in float64 on the CPU, of one linear layer that gives the same logits."""
        own = {name: x.detach().cpu().double() for name, x in self.state_dict().items()}
        whole, directions = own["linear.weight"] * own["gain"], own["directions"]
        weight = (whole[:, :-1] - (whole[:, :-1] @ directions.T * own["cuts"]) @ directions) / own["radius"]
        return weight, whole[:, -1] * _CONSTANT - weight @ own["centre"]


class Classifier(nn.Module):
    """A head, and an encoder that is trained with it."""

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, *inputs: Tensor) -> Tensor:
        """A large batch that needs no gradient, as a test set, goes through the encoder in pieces."""
        if torch.is_grad_enabled() or len(inputs[0]) <= _SCORED_AT_ONCE:
            return self.head(self.encoder(*inputs))
        pieces = zip(*(x.split(_SCORED_AT_ONCE) for x in inputs), strict=True)
        return self.head(torch.cat([self.encoder(*piece) for piece in pieces]))


def loss(model: Any, batch: Batch) -> Tensor:
    """Of a `Head` or a `Classifier`, for each row. The labels come last."""
    *inputs, labels = tensors_of(batch)
    head = model.head if isinstance(model, Classifier) else model
    return F.cross_entropy(model(*inputs), labels, reduction="none") * head.loss_scale


def score(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    *inputs, labels = tensors_of(batch)
    logits = model(*inputs)
    return {"accuracy": logits.argmax(1) == labels, "loss": F.cross_entropy(logits, labels, reduction="none")}
