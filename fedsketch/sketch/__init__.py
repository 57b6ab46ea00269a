"""Count-sketches of tensors, usable without the rest of fedsketch."""

from fedsketch.sketch.csvec import CSVec

__all__ = ["CSVec"]
