"""A file of rules for each family of layers. Importing one registers its rules."""

from fedsketch.clipping.layers import conv, indexing, linear, norm

__all__ = ["conv", "indexing", "linear", "norm"]
