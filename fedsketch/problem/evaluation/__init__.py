"""Scores a model on held-out units, through one noisy sum (docs/evaluation.md). Private."""

from fedsketch.problem.evaluation.base import Evaluation, as_data
from fedsketch.problem.evaluation.choice import PERSON_BOUND, evaluation_for
from fedsketch.problem.evaluation.classes import ManyClasses, TwoClasses
from fedsketch.problem.evaluation.means import MeanScores
from fedsketch.problem.evaluation.regression import Regression

__all__ = [
    "PERSON_BOUND",
    "Evaluation",
    "ManyClasses",
    "MeanScores",
    "Regression",
    "TwoClasses",
    "as_data",
    "evaluation_for",
]
