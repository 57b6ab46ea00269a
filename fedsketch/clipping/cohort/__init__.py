"""Local training for a cohort of clients, each from the same weights. Private."""

from fedsketch.clipping.cohort.training import LocalTraining

__all__ = ["LocalTraining"]
