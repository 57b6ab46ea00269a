"""Tasks by name, built in or on users' files: data, partitions, models and default settings. Private."""

from fedsketch.tasks.defaults import resolve, with_learning_rate
from fedsketch.tasks.registry import load_task, named_task

__all__ = ["load_task", "named_task", "resolve", "with_learning_rate"]
