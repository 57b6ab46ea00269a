"""The server's step, and the class that a new one builds on (docs/extending.md)."""

from fedsketch.optim.adaptive import Adam, Yogi
from fedsketch.optim.base import Optimizer

__all__ = ["Adam", "Optimizer", "Yogi"]
