"""Shamir shares of 128-bit seeds, by MPyC. Share i belongs to the member at place i."""

import functools
import logging
import os
import random
import secrets
import threading
from typing import Any

SEED = 16  # bytes in a seed, and in a share of one
_PRIME = 2**128 - 159
_importing = threading.Lock()


@functools.cache
def _library() -> tuple[Any, Any]:
    """MPyC's threshold sharing, and the field.

    Importing MPyC parses the command line and configures logging and asyncio, unless READTHEDOCS is set. Its
    modules also log through the root logger, which would install a handler if it had none, and its test for
    primes draws from the global `random`, which the user may have seeded.
    """
    with _importing:
        before, handler = os.environ.get("READTHEDOCS"), logging.NullHandler()
        random_state = random.getstate()
        os.environ["READTHEDOCS"] = "True"
        logging.root.addHandler(handler)
        try:
            from mpyc import finfields, thresha

            return thresha, finfields.GF(_PRIME)
        finally:
            random.setstate(random_state)
            logging.root.removeHandler(handler)
            if before is None:
                del os.environ["READTHEDOCS"]
            else:
                os.environ["READTHEDOCS"] = before


def _to_bytes(element: int) -> bytes:
    return (int(element) % _PRIME).to_bytes(SEED, "little")


def _to_elements(data: bytes) -> list[int]:
    return [int.from_bytes(data[start : start + SEED], "little") for start in range(0, len(data), SEED)]


def new_seed() -> bytes:
    return _to_bytes(secrets.randbelow(_PRIME))


def split(seeds: bytes, quorum: int, members: int) -> list[bytes]:
    """For each member, its share of each of the concatenated seeds. Fewer than `quorum` shares say nothing."""
    thresha, field = _library()
    rows = thresha.random_split(field, _to_elements(seeds), quorum - 1, members)
    return [b"".join(map(_to_bytes, row)) for row in rows]


def combine(shares: dict[int, bytes]) -> list[bytes]:
    """The seeds, from a quorum of members' concatenated shares. A wrong share gives a wrong seed."""
    thresha, field = _library()
    points = [(place + 1, _to_elements(row)) for place, row in sorted(shares.items())]
    return [_to_bytes(seed) for seed in thresha.recombine(field, points)]
