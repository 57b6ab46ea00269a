"""Each message is one uint8 tensor, named after its phase. A request starts with a bitmap of the members left."""

import enum

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.privacy.secure_sum.keys import KEY, TAG
from fedsketch.privacy.secure_sum.packing import packed_size
from fedsketch.privacy.secure_sum.sharing import SEED

Tensors = dict[str, Tensor]

PUBLIC_KEYS = 2 * KEY  # for channels, then for pair masks
SEALED = 2 * SEED + TAG  # a share of the pair masks' seed, then of the own mask's


class Phase(enum.IntEnum):
    KEYS = 0  # down: nothing. Up: two public keys, and a commitment to the own mask's seed
    SHARES = 1  # down: all public keys. Up: sealed shares for each peer
    MASKED = 2  # down: sealed shares from each peer. Up: the masked cells
    UNMASK = 3  # down: only the bitmap. Up: for each member that shared, a share of one of its two seeds
    OVER = 4


def bitmap_size(members: int) -> int:
    return (members + 7) // 8


def to_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def to_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def write(phase: Phase, payload: bytes) -> Tensors:
    return {phase.name.lower(): to_tensor(payload)}


def read(phase: Phase, message: Tensors) -> bytes:
    name = phase.name.lower()
    if set(message) != {name} or message[name].dtype != torch.uint8 or message[name].ndim != 1:
        raise FedsketchError(f"the secure sum expected one vector of bytes named '{name}', and got something else")
    return to_bytes(message[name])


def to_bitmap(places: list[int], members: int) -> bytes:
    return sum(1 << place for place in places).to_bytes(bitmap_size(members), "little")


def to_places(bitmap: bytes) -> list[int]:
    bits = int.from_bytes(bitmap, "little")
    return [place for place in range(bits.bit_length()) if bits >> place & 1]


def require_size(payload: bytes, size: int) -> None:
    if len(payload) != size:
        raise FedsketchError(f"the secure sum expected {size} bytes, and got {len(payload)}")


def records(payload: bytes, places: list[int], size: int) -> dict[int, bytes]:
    """A record of `size` bytes for each place, in order."""
    require_size(payload, len(places) * size)
    return {place: payload[index * size : (index + 1) * size] for index, place in enumerate(places)}


def forms(members: int, cells: int, bits: int) -> tuple[list[Tensors], list[Tensors]]:
    """Blank replies and requests of the sizes that one member has in a sum without dropouts."""
    sealed = (members - 1) * SEALED
    replies = (PUBLIC_KEYS + KEY, sealed, packed_size(cells, bits), members * SEED)
    requests = (bitmap_size(members) + body for body in (members * PUBLIC_KEYS, sealed, 0))
    return (
        [write(Phase(phase), bytes(size)) for phase, size in enumerate(replies)],
        [write(Phase(phase), bytes(size)) for phase, size in enumerate(requests, 1)],
    )
