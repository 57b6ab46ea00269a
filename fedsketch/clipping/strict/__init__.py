"""Clipping that holds against whoever chooses the weights. Private."""

from fedsketch.clipping.strict.broken import refuse_broken_model
from fedsketch.clipping.strict.clipper import StrictClipper
from fedsketch.clipping.strict.vetting import whole_tiles

__all__ = ["StrictClipper", "refuse_broken_model", "whole_tiles"]
