"""Shamir shares of 128-bit seeds, over the prime 2^128 - 159.

A seed is the value at 0 of a polynomial of degree `quorum - 1`, whose other coefficients are uniform and secret. The
member at place i holds its value at i + 1. Any `quorum` values fix the polynomial, and fewer fit every seed equally.
"""

import math
import operator
import secrets

SEED = 16  # bytes in a seed, and in a share of one
_PRIME = 2**128 - 159


def _to_bytes(element: int) -> bytes:
    return (element % _PRIME).to_bytes(SEED, "little")


def _to_elements(data: bytes) -> list[int]:
    return [int.from_bytes(data[start : start + SEED], "little") for start in range(0, len(data), SEED)]


def new_seed() -> bytes:
    return _to_bytes(secrets.randbelow(_PRIME))


def _value_at(x: int, coefficients: list[int]) -> int:
    """By Horner's rule, from the highest power down."""
    value = 0
    for coefficient in coefficients:
        value = value * x + coefficient
    return value


def split(seeds: bytes, quorum: int, members: int) -> list[bytes]:
    """For each member, its share of each of the concatenated seeds. Fewer than `quorum` shares say nothing."""
    polynomials = [[*(secrets.randbelow(_PRIME) for _ in range(quorum - 1)), seed] for seed in _to_elements(seeds)]
    return [b"".join(_to_bytes(_value_at(place + 1, each)) for each in polynomials) for place in range(members)]


def _lagrange_weight(x: int, points: list[int]) -> int:
    """What the polynomial's value at `x` counts for in its value at 0."""
    others = [point for point in points if point != x]
    return math.prod(others) * pow(math.prod(point - x for point in others), -1, _PRIME) % _PRIME


def combine(shares: dict[int, bytes]) -> list[bytes]:
    """The seeds, from a quorum of members' concatenated shares. A wrong share gives a wrong seed."""
    points = [place + 1 for place in shares]
    weights = [_lagrange_weight(x, points) for x in points]
    by_seed = zip(*map(_to_elements, shares.values()), strict=True)
    return [_to_bytes(sum(map(operator.mul, weights, values))) for values in by_seed]
