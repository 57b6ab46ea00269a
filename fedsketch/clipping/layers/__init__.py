"""A file of rules for each family of layers. Importing one registers its rules. Private."""

from fedsketch.clipping.layers import (
    attention,
    broadcast,
    conv,
    einsum,
    embedding,
    experts,
    indexing,
    linear,
    norm,
    pooling,
    recurrent,
)

__all__ = [
    "attention",
    "broadcast",
    "conv",
    "einsum",
    "embedding",
    "experts",
    "indexing",
    "linear",
    "norm",
    "pooling",
    "recurrent",
]
