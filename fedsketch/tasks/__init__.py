"""The built-in tasks: data, partitions, models and default settings. Private."""

from fedsketch.tasks.classification import load_task
from fedsketch.tasks.defaults import resolve, with_learning_rate

__all__ = ["load_task", "resolve", "with_learning_rate"]
