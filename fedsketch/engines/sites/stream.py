"""What the two ends of the link have in common. Each site has one gRPC stream, which it opens.

The stream begins with a greeting each way. Then the server sends a batch of messages, and the site answers it with a
batch, in turn. gRPC frames, encrypts and paces it all; a large message is only cut into chunks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import pydantic

from fedsketch import __version__
from fedsketch.config.offers import Offer
from fedsketch.errors import FedsketchError

SERVICE, METHOD = "fedsketch.Link1", "Session"
CHUNK = 2**20
# A chunk's first byte. The first two flags may be combined.
ENDS_MESSAGE, ENDS_BATCH, DECIDING = 1, 2, 4
_PING_MS = 5000  # a peer that is cut off is noticed within about twice this
OPTIONS = [
    ("grpc.max_receive_message_length", CHUNK + 1),
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", _PING_MS),
    ("grpc.http2.ping_timeout_ms", 4 * _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
]


class Greeting(pydantic.BaseModel):
    release: str = __version__
    roster: str  # its fingerprint
    offer: Offer = Offer()  # a site's
    only_checks: bool = False  # whether the site will hang up again

    @classmethod
    def read(cls, data: bytes) -> "Greeting":
        try:
            return cls.model_validate_json(data)
        except pydantic.ValidationError:
            raise FedsketchError("received a greeting that this release cannot read") from None

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


def mismatch(server: Greeting, site: Greeting) -> str | None:
    """Why the two cannot work together, if they cannot."""
    if server.release != site.release:
        return f"the server has release {server.release[:40]} and the site {site.release[:40]}: install the same one"
    if server.roster != site.roster:
        return (
            f"the server has the roster {server.roster[:40]} and the site {site.roster[:40]}: get the same roster.toml"
        )
    return None


def chunks_of(batch: Sequence[bytes]) -> Iterator[bytes]:
    if not batch:
        yield bytes([ENDS_BATCH])
    for number, message in enumerate(batch, 1):
        for start in range(0, len(message), CHUNK):
            flags = (ENDS_MESSAGE | ENDS_BATCH * (number == len(batch))) * (start + CHUNK >= len(message))
            yield b"".join([bytes([flags]), memoryview(message)[start : start + CHUNK]])


def messages_in(chunks: Iterable[bytes], most_bytes: Callable[[], int]) -> Iterator[bytes | int]:
    """Each message, and the flags ENDS_BATCH and DECIDING where they occur. A chunk of any other form raises."""
    parts: list[memoryview] = []
    for chunk in chunks:
        flags, body = chunk[0] if chunk else -1, memoryview(chunk)[1:]
        if flags in (ENDS_BATCH, DECIDING) and not (body or parts):
            yield flags
            continue
        if not (len(body) == CHUNK if flags == 0 else body and flags in (ENDS_MESSAGE, ENDS_MESSAGE | ENDS_BATCH)):
            raise FedsketchError("received a malformed chunk")
        if len(parts) * CHUNK + len(body) > most_bytes():
            raise FedsketchError(f"received a message of more than {most_bytes():,} bytes")
        parts.append(body)
        if flags:
            message, parts = b"".join(parts), []
            yield message
        if flags & ENDS_BATCH:
            yield ENDS_BATCH
