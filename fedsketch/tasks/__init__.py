"""Tasks by name, built in or on users' files: data, partitions and models. Private."""

from fedsketch.tasks.registry import load_task, named_task

__all__ = ["load_task", "named_task"]
