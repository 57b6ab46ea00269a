"""A run's id: a random, public name that it keeps across stops, so that a node can tell which run is resumed."""

import secrets
from dataclasses import dataclass, field

import torch

from fedsketch.federation import wire
from fedsketch.methods.base import Tensors

_ID_BYTES = 16


@dataclass(frozen=True)
class Run:
    id: str = field(default_factory=lambda: secrets.token_hex(_ID_BYTES))
    since: int = 0  # the rounds that were begun before it had this id
    # Of the numbers of nodes that have drawn shares of noise which were sized for colluding clients, the worst:
    exposed_to: int | None = None  # among real nodes
    simulated_on: int | None = None  # among simulated ones, which count if the run goes on with real nodes


def as_tensors(id: str) -> Tensors:
    return {"run": wire.pack_bytes(bytes.fromhex(id))} if id else {}


def id_in(tensors: Tensors) -> str:
    """Empty if there is none. It is a few hex digits whatever was sent, and so is safe in a file's name."""
    run = tensors.get("run")
    return "" if run is None or run.dtype != torch.uint8 else wire.unpack_bytes(run)[:_ID_BYTES].hex()
