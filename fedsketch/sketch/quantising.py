"""Values as 16-, 8- or 4-bit integers, with a float32 scale for each block of 256 (docs/formats.md).

A scale depends on the values and rounding is not linear, so this is sound only after the noise.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = dict[str, Tensor]

_BLOCK = 256
SCALE_BITS = 32 / _BLOCK  # for each value
_TYPES = {16: torch.int16, 8: torch.int8}


def pack(levels: Tensor, bits: int) -> Tensor:
    """Signed integers of `bits` bits. Two of 4 bits share a byte, and an odd row is padded with the least, -8."""
    if bits in _TYPES:
        return levels.to(_TYPES[bits])
    if levels.is_cpu and levels.dim() == 1:  # NumPy's calls cost a fraction of torch's, and a table is small
        padded = np.zeros((levels.numel() + 1) // 2 * 2, np.uint8)
        padded[: levels.numel()] = levels.numpy(force=True) + 8
        pairs = padded.view("<u2")
        return torch.from_numpy((pairs | pairs >> 4).astype(np.uint8))
    nibbles = F.pad((levels + 8).to(torch.uint8), (0, levels.shape[-1] % 2))
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack(packed: Tensor) -> Tensor:
    if packed.dtype != torch.uint8:
        return packed
    if packed.is_cpu and packed.dim() == 1:
        pairs = packed.numpy().astype("<u2")
        return torch.from_numpy(((pairs | pairs << 4) & 0x0F0F).astype("<u2", copy=False).view(np.int8) - 8)
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).view(torch.int8).sub_(8)


def _blocks(x: Tensor) -> Tensor:
    return F.pad(x.flatten().float(), (0, -x.numel() % _BLOCK)).view(-1, _BLOCK)


def _shaped(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten()[: like.numel()].view(like.shape)


def quantise(tensors: Tensors, bits: int) -> Tensors:
    """Rounds the floating-point tensors to the nearest step. A block that is not finite stays so, by its scale."""
    packed = dict(tensors)
    for name, x in tensors.items():
        if bits < 32 and x.is_floating_point():
            blocks, most = _blocks(x), 2 ** (bits - 1) - 1
            scale = blocks.abs().amax(1) / most
            steps = (blocks / scale[:, None]).nan_to_num_(0).round_().clamp_(-most, most)
            packed |= {name: pack(_shaped(steps, x), bits), f"{name}.scale": scale}
    return packed


def _values(packed: Tensor, scale: Tensor) -> Tensor:
    levels = unpack(packed)
    if packed.dtype == torch.uint8 and levels.numel() and levels.flatten()[-1] == -8:
        levels = levels[..., :-1]
    return _shaped(_blocks(levels) * scale[:, None], levels)


def dequantise(tensors: Tensors) -> Tensors:
    return {
        name: _values(x, tensors[f"{name}.scale"]) if f"{name}.scale" in tensors else x
        for name, x in tensors.items()
        if not name.endswith(".scale")
    }
