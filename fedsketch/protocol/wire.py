"""Messages as bytes: a fixed header and a safetensors body (docs/formats.md). Nothing is unpickled."""

import enum
import struct
from dataclasses import dataclass

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError

VERSION = 1
KERNELS = ("cpu", "cuda", "reference")
_MAGIC = b"FSKM"
_HEADER = struct.Struct("<4sBBBxII")


class Kind(enum.IntEnum):
    START = 1  # to the clients: the settings and the first model
    UPLOAD = 2  # to the server: what one client makes of its table
    UPDATE = 3  # to the clients: the result of a round
    REQUEST = 4  # to the clients: coordinates whose exact values the server wants
    ANSWER = 5  # to the server: one client's values there


@dataclass(frozen=True)
class Message:
    kind: Kind
    round: int
    tensors: dict[str, Tensor]
    client: int = 0
    kernels: str = "cpu"

    def encode(self) -> bytes:
        header = _HEADER.pack(_MAGIC, VERSION, self.kind, KERNELS.index(self.kernels), self.round, self.client)
        return header + safetensors.torch.save({name: x.cpu().contiguous() for name, x in self.tensors.items()})


def decode(data: bytes, device: torch.device | str = "cpu") -> Message:
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise FedsketchError("received something that is not a fedsketch message")
    _, version, kind, kernels, round, client = _HEADER.unpack_from(data)
    if version != VERSION:
        raise FedsketchError(f"received a message in format {version}, and this release speaks format {VERSION}")
    try:
        tensors = {name: x.to(device) for name, x in safetensors.torch.load(data[_HEADER.size :]).items()}
        return Message(Kind(kind), round, tensors, client, KERNELS[kernels])
    except (safetensors.SafetensorError, ValueError, IndexError, KeyError) as error:
        raise FedsketchError(f"received a damaged message: {error}") from None


def pack_text(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def unpack_text(tensor: Tensor) -> str:
    return tensor.cpu().numpy().tobytes().decode()
