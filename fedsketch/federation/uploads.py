"""How a table becomes an upload, and an upload something that adds up, where there is no secure sum."""

import math

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.replica import Replica
from fedsketch.federation.setup import Setup
from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors
from fedsketch.privacy.dither import Dither
from fedsketch.sketch.quantising import dequantise, pack, quantise, unpack

_ROUNDING_SHARES = {4: 0.02, 8: 0.002, 16: 1e-6}  # the variance that dither adds to the sum, over the noise's
_ALIGNMENT = 0.1  # how much a client's examples are taken to have in common


def dither_for(setup: Setup, cells: int) -> Dither | None:
    """From public numbers alone. The step is small beside the noise, unless the range would then cut into a table."""
    plan, bits = setup.plan, setup.bits
    if plan.noise != "server" or bits == 32:
        return None
    assert plan.clip_norm is not None
    units = setup.expected / setup.members
    fine = plan.noise_multiplier * math.sqrt(12 * _ROUNDING_SHARES[bits] / setup.members)
    roomy = 4 * math.sqrt((units + (_ALIGNMENT * units) ** 2) / cells) / 2 ** (bits // 2 + 1)
    return Dither(max(fine, roomy) * plan.clip_norm, bits)


def split(table: Tensor, cells: int) -> Tensors:
    return {"table": table[:cells], "count": table[cells:]} if len(table) > cells else {"table": table}


def joined(parts: Tensors) -> Tensor:
    """The inverse of `split`."""
    return torch.cat([parts[name] for name in ("table", "count") if name in parts])


def upload(replica: Replica, table: Tensor, client: int, memory: Tensors) -> Tensors:
    setup, method = replica.setup, replica.method
    parts = split(table, method.cells)
    if dither := dither_for(setup, method.cells):
        key = setup.plan.source("dither", client, replica.round).key()
        levels = dither.encode(parts["table"], key) - 2 ** (dither.bits - 1)
        return parts | {"table": pack(levels, dither.bits), "key": wire.pack_bytes(key)}
    table = parts.pop("table")
    return parts | quantise(method.upload(table, replica.round, memory), setup.bits)


def summand(replica: Replica, tensors: Tensors) -> Tensors:
    """Of an upload that has the right form."""
    method, parts = replica.method, dict(tensors)
    if dither := dither_for(replica.setup, method.cells):
        levels = unpack(parts["table"])[: method.cells].to(torch.int32) + 2 ** (dither.bits - 1)
        table = dither.decode(levels, wire.unpack_bytes(parts.pop("key")))
        return parts | {"table": table.to(replica.device)}
    if "index" in parts and not sparse.is_index(parts["index"], method.size):
        raise FedsketchError(f"coordinates must ascend, below {method.size}")
    return method.summand(dequantise(parts))
