"""Modules that turn a pretrained network's inputs into a row of features. They are always in eval mode."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsketch.errors import FedsketchError

POOLINGS = ("mean", "cls", "lasttoken")  # as sentence-transformers names them


class FrozenBatchNorm(nn.Module):
    """A BatchNorm as it is in eval mode: a fixed scale and shift, which mixes no examples. Its state is unchanged."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: _BatchNorm) -> None:
        super().__init__()
        self.eps = norm.eps
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            self.register_buffer(name, None if (x := getattr(norm, name)) is None else x.detach())

    def forward(self, x: Tensor) -> Tensor:
        shape, scale = (-1, *[1] * (x.dim() - 2)), (self.running_var + self.eps).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        shift = -self.running_mean * scale if self.bias is None else self.bias - self.running_mean * scale
        return x * scale.view(shape) + shift.view(shape)


class Encoder(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        for name, module in list(network.named_modules()):
            if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d) and module.track_running_stats:
                network.set_submodule(name, FrozenBatchNorm(module))
        self.network = network
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """No dropout: the privacy noise regularises already."""
        return super().train(False)


class TextEncoder(Encoder):
    """Pools the states of a text's tokens, which come before any padding, and standardises the result."""

    def __init__(self, network: Any, pooling: str) -> None:
        if getattr(network, "pooler", None) is not None and network.config.model_type != "albert":
            network.pooler = None  # nothing reads its result. ALBERT cannot do without it
        network.config.use_cache = False
        super().__init__(network)
        self.pooling = pooling

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states = self.network(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
        lengths, places = mask.sum(1, keepdim=True), torch.arange(mask.shape[1], device=mask.device)
        if self.pooling == "mean":
            weights = mask / lengths.clamp(min=1)
        else:
            weights = (places == (lengths - 1) * (self.pooling == "lasttoken")).float()
        return F.layer_norm((states * weights[..., None]).sum(1), states.shape[2:], eps=1e-12)


class PictureEncoder(Encoder):
    """An image classifier up to the input of its last layer, which is named in `last`."""

    def __init__(self, network: Any) -> None:
        layers = [(name, x) for name, x in network.named_modules() if isinstance(x, nn.Linear)]
        last = [name for name, x in layers if "classifier" in name and x.out_features == network.config.num_labels]
        if len(last) != 1:
            raise FedsketchError(f"a {type(network).__name__} does not end in one linear layer: choose another model")
        network.set_submodule(last[0], nn.Identity())
        super().__init__(network)
        self.last, self._dtype = last[0], network.dtype

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(pixel_values=pixels.to(self._dtype)).logits.float()
