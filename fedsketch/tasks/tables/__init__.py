"""Task csv: users' own tables. Private."""

from fedsketch.tasks.tables.task import load

__all__ = ["load"]
