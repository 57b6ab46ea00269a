"""The classes of the sketchedsgd package, on fedsketch's methods. They simulate workers, and add no privacy."""

from fedsketch.sketchedsgd.model import SketchedModel
from fedsketch.sketchedsgd.optimizer import SketchedSGD
from fedsketch.sketchedsgd.summer import SketchedSum

__all__ = ["SketchedModel", "SketchedSGD", "SketchedSum"]
