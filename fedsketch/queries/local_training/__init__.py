"""Local training for a cohort of clients, each from the same weights. Private."""

from fedsketch.queries.local_training.training import LocalTraining

__all__ = ["LocalTraining"]
