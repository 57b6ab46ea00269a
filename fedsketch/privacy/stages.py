"""The stages of a run besides its training, and the units that are held out for the last of them.

Each stage is one release of the Gaussian mechanism, on all the units of its side. A hash of a unit's id decides
whether it is held out, whatever the other data. No unit is on both sides, so a run spends the larger of their budgets.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsketch.clipping.batches import Batch, size_of, tensors_of

BEFORE, AFTER, HELD_OUT = "before", "after", "held out"


@dataclass(frozen=True)
class Stage:
    name: str
    when: str  # before the training or after it, on the same units; or last of all, on those that are held out
    noise_multiplier: float = 1.0
    outputs: str = ""  # for an evaluation, as JSON: the number of classes, or the names of the scores


def is_held_out(ids: Tensor, share: float) -> Tensor:
    """For each int64 id. Ledgers and resumed runs rely on this hash, SplitMix64's, so it never changes."""
    x = ids.cpu().numpy().astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((x ^ (x >> np.uint64(31))) < np.uint64(int(share * 2**64)))


def row_ids(batch: Batch) -> Tensor:
    """An id for each example that has none: a hash of its own bytes."""
    size, tensors = (
        size_of(batch),
        [batch[name] for name in sorted(batch)] if isinstance(batch, dict) else tensors_of(batch),
    )
    if not size:
        return torch.zeros(0, dtype=torch.int64)
    parts = [
        x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).view(size, -1).numpy() for x in tensors if x.numel()
    ]
    digests = []
    for row in zip(*parts, strict=True):
        digest = hashlib.blake2b(digest_size=8)
        for part in row:
            digest.update(part)
        digests.append(digest.digest())
    return torch.from_numpy(np.frombuffer(b"".join(digests), "<i8").astype(np.int64))
