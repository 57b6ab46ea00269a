"""Uses a finished run's model on new rows or pictures (docs/predict.md). Private."""

from fedsketch.prediction.runs import load

__all__ = ["load"]
