"""Values as 16- or 8-bit integers, with a float32 scale for each block of 256 (docs/formats.md).

A scale depends on the values and rounding is not linear, so this is sound only after the noise.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.methods.base import Tensors

_BLOCK = 256
_TYPES = {16: torch.int16, 8: torch.int8}


def _blocks(x: Tensor) -> Tensor:
    return F.pad(x.flatten().float(), (0, -x.numel() % _BLOCK)).view(-1, _BLOCK)


def _shaped(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten()[: like.numel()].view(like.shape)


def quantise(tensors: Tensors, bits: int) -> Tensors:
    """Rounds the floating-point tensors to the nearest step. A block that is not finite stays so, by its scale."""
    packed = dict(tensors)
    for name, x in tensors.items():
        if bits in _TYPES and x.is_floating_point():
            blocks, most = _blocks(x), torch.iinfo(_TYPES[bits]).max
            scale = blocks.abs().amax(1) / most
            steps = (blocks / scale[:, None]).nan_to_num_(0).round_().clamp_(-most, most)
            packed |= {name: _shaped(steps.to(_TYPES[bits]), x), f"{name}.scale": scale}
    return packed


def dequantise(tensors: Tensors) -> Tensors:
    return {
        name: _shaped(_blocks(x) * tensors[f"{name}.scale"][:, None], x) if f"{name}.scale" in tensors else x
        for name, x in tensors.items()
        if not name.endswith(".scale")
    }
