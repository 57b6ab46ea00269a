"""Task csv: users' own tables."""

from fedsketch.tasks.tables.task import load

__all__ = ["load"]
