"""Clipping that holds against whoever chooses the weights. Private."""

from fedsketch.clipping.strict.clipper import StrictClipper
from fedsketch.clipping.strict.vetting import whole_tiles

__all__ = ["StrictClipper", "whole_tiles"]
