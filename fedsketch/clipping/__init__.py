"""Per-example norms, sketches and clipped sums."""

from fedsketch.clipping.clipper import Clipper

__all__ = ["Clipper"]
