"""What the server and all members agree on before a round, and the limits of it."""

import functools
import hashlib
import math
import struct
from dataclasses import dataclass

from fedsketch.errors import FedsketchError

VERSION = 1
MOST_MEMBERS = 1024
MOST_CELLS = 2**32
LEAST_BITS, MOST_BITS = 16, 24


def require_cohort(members: int) -> None:
    if members < 2:
        raise FedsketchError(f"a secure sum needs at least 2 clients, not {members}: use --noise worker")
    if members > MOST_MEMBERS:
        raise FedsketchError(
            f"a secure sum takes at most {MOST_MEMBERS} clients a round, not {members}: use fewer, or --noise worker"
        )


def require_bits(bits: int) -> None:
    if not LEAST_BITS <= bits <= MOST_BITS:
        raise FedsketchError(f"a cell of a secure sum has {LEAST_BITS} to {MOST_BITS} bits, not {bits}")


def require_sound(members: int, quorum: int, colluders: int) -> None:
    """Any `quorum` shares open a secret, so the colluders must be fewer; that also leaves one honest share of noise."""
    require_cohort(members)
    if colluders < 1:
        raise FedsketchError(
            f"a client knows its own share of the noise, so {colluders} colluders are too few: use --colluders 1"
        )
    if colluders >= members:
        raise FedsketchError(
            f"{colluders} colluders leave none of {members} clients to protect: "
            f"use --colluders {members - 1} with --quorum 1"
        )
    if quorum > members:
        raise FedsketchError(f"{members} clients cannot reach a quorum of {quorum}: use --quorum 1")
    if quorum <= colluders:
        raise FedsketchError(
            f"with --colluders {colluders}, a quorum of {quorum} could unmask any client and know all the noise: "
            f"use --quorum {math.floor(1e4 * (colluders + 1) / members) / 1e4:g}"
        )


@dataclass(frozen=True)
class SumTerms:
    members: tuple[int, ...]  # client ids, ascending; inside the protocol a member is its place in this tuple
    quorum: int  # the fewest members that may remain, and the number of shares that open a secret
    cells: int
    bits: int
    context: bytes  # names the run and the round

    def __post_init__(self) -> None:
        require_sound(len(self.members), self.quorum, 1)
        require_bits(self.bits)
        if list(self.members) != sorted(set(self.members)) or self.members[0] < 0 or self.members[-1] > 2**32:
            raise FedsketchError("the members of a secure sum must be distinct, ascending ids from 0 to 2^32")
        if not 1 <= self.cells <= MOST_CELLS:
            raise FedsketchError(f"a secure sum has 1 to 2^32 cells, not {self.cells}")

    @functools.cached_property
    def digest(self) -> bytes:
        """Enters every key, so that parties who disagree on any term cannot read each other."""
        numbers = (VERSION, self.quorum, self.cells, self.bits, len(self.members), *self.members)
        return hashlib.sha256(struct.pack(f"<{len(numbers)}Q", *numbers) + self.context).digest()

    def place(self, client: int) -> int:
        if client not in self.members:
            raise FedsketchError(f"client {client} is not a member of this secure sum")
        return self.members.index(client)
