"""Messages as bytes: a fixed header and a safetensors body (docs/formats.md). Nothing is unpickled."""

import enum
import functools
import json
import math
import re
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.kernels.device_faults import is_device_fault

VERSION = 1
_MAGIC = b"FSKM"
_LARGEST_EMPTY = 2**16  # such a tensor costs its sender nothing, and whoever walks its rows much
_HEADER = struct.Struct("<4sBBBxIIQ")
_SMALL = 2**20  # bytes. Up to here, most of the time of writing a message would go into its preamble
_Form = tuple[tuple[str, torch.dtype, torch.Size], ...]


class Kind(enum.IntEnum):
    START = 1  # to a node: the settings, the plan and the model as it stands
    UPLOAD = 2  # to the server: what one client makes of its table
    UPDATE = 3  # to a node: the result of a round
    REQUEST = 4  # to a node: coordinates whose exact values the server wants
    ANSWER = 5  # to the server: one client's values there
    HELLO = 6  # to the server: which clients a node holds, and why it takes no part if it does not
    ASK = 7  # to a node: the call for a round's uploads
    SECURE = 8  # either way: one client's part in a phase of the secure sum
    LOST = 9  # to the server: a node's copy of the model is missing or has drifted
    SAVE = 10  # to a node: the call for its clients' memories, before a stop
    MEMORY = 11  # either way: one client's momentum and error
    FINISH = 12  # to a site: the run has ended. Back: it has stored the results


# The kinds of an exchange's messages, by its topic. A round's first call is always an ASK.
CALLS = {"answer": Kind.REQUEST, "secure": Kind.SECURE}
REPLIES = {"upload": Kind.UPLOAD, "answer": Kind.ANSWER, "secure": Kind.SECURE}


@dataclass(frozen=True)
class Message:
    kind: Kind
    round: int
    tensors: dict[str, Tensor]
    client: int = 0
    tag: int = 0  # names the model and the hash that it belongs to
    phase: int = 0

    @functools.cached_property
    def encoded(self) -> bytes:
        """For a message that goes to many, and whose tensors no longer change."""
        return self.encode()

    def encode(self) -> bytes:
        header = _HEADER.pack(_MAGIC, VERSION, self.kind, self.phase, self.round, self.client, self.tag)
        if not self.tensors:
            return header
        tensors = {name: x.cpu().contiguous() for name, x in self.tensors.items()}
        is_lone_table = [x.dtype for x in tensors.values()] == [torch.float32]
        if sys.byteorder != "little" or not (is_lone_table or sum(x.nbytes for x in tensors.values()) <= _SMALL):
            return header + safetensors.torch.save(tensors)
        preamble, names = _preamble(_form_of(tensors))
        return b"".join([header, preamble, *(_bytes_of(tensors[name]) for name in names if tensors[name].numel())])


def _bytes_of(x: Tensor) -> memoryview:
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy(force=True).data


def _form_of(tensors: Mapping[str, Tensor]) -> _Form:
    return tuple((name, x.dtype, x.shape) for name, x in tensors.items())


@functools.lru_cache(maxsize=32)
def _preamble(form: _Form) -> tuple[bytes, list[str]]:
    """What safetensors writes before such tensors, and their order. A run's messages have few forms."""
    body = safetensors.torch.save({name: torch.zeros(shape, dtype=dtype, device="cpu") for name, dtype, shape in form})
    preamble = body[: 8 + int.from_bytes(body[:8], "little")]
    places = json.loads(preamble[8:])
    return preamble, sorted((name for name, _, _ in form), key=lambda name: places[name]["data_offsets"])


def size_of(tensors: Mapping[str, Tensor]) -> int:
    """The bytes of a message that holds these."""
    return _size_of(_form_of(tensors))


@functools.lru_cache(maxsize=64)
def _size_of(form: _Form) -> int:
    tensors = {name: torch.zeros(shape, dtype=dtype, device="cpu") for name, dtype, shape in form}
    return len(Message(Kind.UPDATE, 0, tensors).encode())


def kind_of(data: bytes) -> int | None:
    """Without reading the body."""
    return data[5] if len(data) >= _HEADER.size else None


def client_of(data: bytes) -> int:
    """Without reading the body."""
    return _HEADER.unpack_from(data)[5]


def decode(data: bytes, device: torch.device | str = "cpu") -> Message:
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise FedsketchError("received something that is not a fedsketch message")
    _, version, kind, phase, round, client, tag = _HEADER.unpack_from(data)
    if version != VERSION:
        raise FedsketchError(f"received a message in format {version}, and this release speaks format {VERSION}")
    try:
        body = safetensors.torch.load(data[_HEADER.size :]) if len(data) > _HEADER.size else {}
        if any(not x.numel() and math.prod(filter(None, x.shape)) > _LARGEST_EMPTY for x in body.values()):
            raise ValueError("an empty tensor has a vast shape")
        return Message(Kind(kind), round, {name: x.to(device) for name, x in body.items()}, client, tag, phase)
    except (safetensors.SafetensorError, ValueError, KeyError, RuntimeError, TypeError, OverflowError) as error:
        if is_device_fault(error):  # the receiver's own
            raise
        raise FedsketchError(f"received a damaged message: {error}") from None


def pack_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.zeros(0, dtype=torch.uint8)


def unpack_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def files_in(start: Message) -> dict[str, bytes]:
    """A task's public files. Their names are plain, since they are stored with the results."""
    files = {name: unpack_bytes(x) for name, x in sorted(under("file", start.tensors).items())}
    if odd := [name for name in files if not re.fullmatch(r"\w[\w.-]*", name)]:
        raise FedsketchError(f"received a file with the name {odd[0][:80]!r}")
    return files


def prefixed(prefix: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": x for name, x in tensors.items()}


def under(prefix: object, tensors: Mapping[str, Tensor], device: torch.device | None = None) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    return {name.partition(".")[2]: x.to(device) for name, x in tensors.items() if name.startswith(f"{prefix}.")}


def by_number(tensors: Mapping[str, Tensor]) -> dict[int, dict[str, Tensor]]:
    """Groups tensors whose prefixes are numbers, such as clients'."""
    groups: dict[int, dict[str, Tensor]] = {}
    for key, x in tensors.items():
        client, _, name = key.partition(".")
        groups.setdefault(int(client), {})[name] = x
    return groups


def numbered(prefix: str, groups: Mapping[int, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{prefix}.{client}.{name}": x for client, group in groups.items() for name, x in group.items()}
