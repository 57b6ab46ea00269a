"""Picks a task's evaluation from what it declares. No example is read, so a server can do this too."""

from collections.abc import Sequence

from fedsketch.errors import FedsketchError
from fedsketch.problem import outputs
from fedsketch.problem.evaluation.base import Evaluation
from fedsketch.problem.evaluation.classes import ManyClasses, Predict, TwoClasses
from fedsketch.problem.evaluation.means import MeanScores
from fedsketch.problem.evaluation.regression import Regression, Scale
from fedsketch.problem.scorer import Score

PERSON_BOUND = 7.0  # rows. A larger bound adds noise, and a smaller one gives people with many rows too little weight


def evaluation_for(
    score: Score,
    *,
    classes: int | None = None,
    scale: Scale | None = None,
    names: Sequence[str] = ("loss",),
    bound: float = 1,
    predict: Predict = outputs.predict,
) -> Evaluation:
    """`classes` is the number of classes, or 1 for regression. Without it, `score` gives the `names`."""
    if classes is None:
        return MeanScores(score, names, bound)
    if classes < 1:
        raise FedsketchError(f"an evaluation needs the number of classes, or 1 for regression, not {classes}")
    if classes == 1:
        return Regression(scale, bound, predict)
    return TwoClasses(bound, predict) if classes == 2 else ManyClasses(classes, bound, predict)
