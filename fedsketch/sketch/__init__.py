"""Count-sketches of tensors, usable without the rest of fedsketch."""

from fedsketch.sketch.csvec import CSVec
from fedsketch.sketch.tophcs import TopHCS

__all__ = ["CSVec", "TopHCS"]
