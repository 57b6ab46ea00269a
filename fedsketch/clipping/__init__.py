"""Per-example norms, sketches and clipped sums. Private: users import these names from `fedsketch`."""

from fedsketch.clipping.clipper import Clipper
from fedsketch.clipping.layers.custom import register_rule
from fedsketch.clipping.model import replace_batch_norm

__all__ = ["Clipper", "register_rule", "replace_batch_norm"]
