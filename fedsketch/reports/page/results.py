"""The table of metrics, and the charts of a model's results."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fedsketch.reports.page.facts import Facts
from fedsketch.reports.page.geometry import Axis, Label, Plot, finite
from fedsketch.reports.page.wording import METRICS, is_number, metric_value, number, percent

_SIZE = (400, 300)
_MOST_POINTS = 300  # of the history
# Each curve's title, its axes, and how to read it.
_CURVES = {
    "roc": ("ROC curve", "False positive rate", "Sensitivity", "Higher is better. The dashed line is chance."),
    "calibration": ("Calibration", "Predicted risk", "Observed rate", "On the dashed line, risks are as predicted."),
    "confidence": ("Calibration", "Confidence in the top class", "Accuracy", "On the dashed line, the two agree."),
    "observed": ("Observed against predicted", "Predicted", "Mean observed", "On the dashed line, the two agree."),
}


class Row(NamedTuple):
    title: str
    value: str
    interval: str
    meaning: str


def metric_rows(facts: Facts) -> list[Row]:
    evaluation = facts.evaluation or {}
    metrics = {**evaluation.get("metrics", {}), **(facts.summary.get("metrics") or {})}
    rows = []
    for name in [*(name for name in METRICS if name in metrics), *(name for name in metrics if name not in METRICS)]:
        title, meaning, _ = METRICS.get(name, (name, "", False))
        if name == "accuracy" and is_number(rate := metrics.get("true_rate", math.nan)):
            meaning += f" Always guessing the commoner class gives {percent(max(rate, 1 - rate))}."
        if name in ("auroc", "auprc") and "mean_confidence" in metrics:
            meaning += " This is the mean over the classes, each taken as the case in turn."
        interval = " to ".join(metric_value(name, end) for end in evaluation.get("intervals", {}).get(name, ()))
        rows.append(Row(title, metric_value(name, metrics[name]), interval, meaning))
    return rows


def _whole_percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _curves(facts: Facts) -> Iterator[tuple[Plot, str]]:
    curves = (facts.evaluation or {}).get("curves", {})
    for name, (title, across, up, note) in _CURVES.items():
        if name in curves and (points := finite(zip(curves[name]["x"], curves[name]["y"], strict=True))):
            values = [value for point in points for value in point]
            label: Label = number
            if name != "observed":
                values, label = [0, *values], _whole_percent
            x, y = Axis.linear(values, across, label), Axis.linear(values, up, label)
            yield Plot(title, points, x, y, _SIZE, [(end, end) for end in x.stops], dots=name != "roc"), note


def _history(facts: Facts) -> Iterator[tuple[Plot, str]]:
    records = facts.summary.get("history") or []
    for name in ("auroc", "r2", "perplexity", "accuracy", "loss"):
        points = finite((record["round"], record.get(name)) for record in records)
        if len(points) > 1:
            points = points[:: -(len(points) // _MOST_POINTS + 1)][::-1]
            rounds, values = zip(*points, strict=True)
            title, _, is_share = METRICS[name]
            x = Axis.linear([0, *rounds], "Round", most=min(5, max(int(rounds[-1]), 1)))
            y = Axis.linear(values, title, _whole_percent if is_share else number)
            yield Plot("During training", points, x, y, _SIZE), "On the test set."
            return


def charts(facts: Facts) -> list[tuple[Plot, str]]:
    """Each with a note on how to read it."""
    return [*_curves(facts), *_history(facts)]
