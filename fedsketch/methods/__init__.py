"""Compression methods, a file each, and the two classes that a new one builds on (docs/extending.md)."""

from fedsketch.methods.base import Method
from fedsketch.methods.worker import WorkerMethod

__all__ = ["Method", "WorkerMethod"]
