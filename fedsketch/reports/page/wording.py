"""Numbers, metrics and the guarantee, in words for readers who know neither privacy nor machine learning."""

import datetime
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_WEAK = 10  # an epsilon above this bounds almost nothing
_UNITS = {
    "example": ("one record", "A person with several records is protected less."),
    "person": ("all the records of one person", "It assumes that no person has records at more than {sites}."),
    "client": ("all the data of one site", "A person whose data lies at several sites is protected less."),
}
# Each metric's title, its meaning, and whether it is shown as a percentage.
METRICS = {
    "auroc": ("AUROC", "How often a case is ranked above a non-case. 0.5 is chance, and 1 is perfect.", False),
    "auprc": ("AUPRC", "The mean share of cases among those flagged. Chance is their rate.", False),
    "accuracy": ("Accuracy", "How often the most likely class is the right one.", True),
    "mean_risk": ("Mean predicted risk", "It should be close to the observed rate.", True),
    "true_rate": ("Observed rate", "The share of records that are cases.", True),
    "mean_confidence": ("Mean confidence", "The chance given to the top class. It should match the accuracy.", True),
    "calibration_error": ("Calibration error", "The mean gap between predicted and observed rates.", True),
    "r2": ("R²", "The share of variance explained. 0 is no better than the mean, and 1 is perfect.", False),
    "absolute_error": ("Mean absolute error", "The typical miss, in the units of the label.", False),
    "root_mean_squared_error": ("Root mean squared error", "A typical miss, with more weight on large ones.", False),
    "perplexity": ("Perplexity", "Among how many tokens the model hesitates. Lower is better.", False),
    "loss": ("Loss", "What training tries to reduce. Lower is better.", False),
}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def number(value: float | None) -> str:
    if value is None or not is_number(value):
        return "n/a"
    for size, suffix in ((1e15, ""), (1e12, "T"), (1e9, "B"), (1e6, "M")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}" if suffix else f"{value:.3g}"
    return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value + 0.0:.{4 if abs(value) >= 999 else 3}g}"


def percent(share: float | None) -> str:
    return f"{share:.1%}" if is_number(share) else "n/a"


def rough_percent(share: float) -> str:
    """For a noisy share, whose decimals would mean nothing."""
    return "under 1%" if share < 0.01 else f"{min(share, 1):.0%}"


def counted(units: float) -> str:
    """A noisy count."""
    return f"about {round(units, -1 if units > 99 else 0):,.0f}"


def unit_names(summary: Mapping[str, Any]) -> str:
    return {"person": "people", "client": "sites"}.get(summary.get("unit", ""), "records")


def day(days: float) -> str:
    try:
        return (datetime.date(1970, 1, 1) + datetime.timedelta(days)).isoformat()
    except (OverflowError, ValueError):
        return number(days)


def rounded_up(bound: float | None) -> str:
    """Never below the bound itself."""
    return f"{math.ceil(bound * 1000) / 1000:.15g}" if bound is not None and is_number(bound) else "no guarantee"


def _chance(delta: float) -> str:
    """Never below delta itself."""
    return f"1 in {math.floor(1 / delta * (1 + 1e-12)):,}" if 1e-10 <= delta <= 0.01 else f"{delta:g}"


def metric_value(name: str, value: float | None) -> str:
    if name in METRICS and METRICS[name][2]:
        return percent(value)
    return f"{value:.3f}" if value is not None and 0.01 <= abs(value) < 10 else number(value)


@dataclass(frozen=True)
class Guarantee:
    holds: bool
    headline: str
    meaning: str
    cautions: tuple[str, ...] = ()
    observers: tuple[tuple[str, float | None], ...] = ()


def _observers(summary: Mapping[str, Any], epsilon: float) -> tuple[tuple[str, float | None], ...]:
    seen = summary.get("epsilon_if_cohorts_are_seen", epsilon)
    cohorts = [("Someone who also learns which sites took part in each round", seen)]
    return (
        ("Anyone who sees the results or this page, the other sites included", epsilon),
        *(cohorts if seen is None or seen > epsilon else []),
        ("The coordinating server, if it follows the protocol", summary.get("epsilon_against_server")),
        ("The coordinating server, if it cheats", summary.get("epsilon_against_cheating_server")),
    )


def guarantee(summary: Mapping[str, Any], sites_per_person: int = 1) -> Guarantee:
    """After an early ending this gives the planned epsilon, which holds however the ending was chosen."""
    epsilon, risk = summary.get("planned_epsilon") or summary.get("epsilon"), "Treat them like the records themselves."
    if summary.get("guarantee") == "void":
        why = "The noise came from a seed, so anyone who knows the seed can remove it."
        return Guarantee(False, "The privacy guarantee is void", f"{why} The results may reveal records. {risk}")
    if summary.get("guarantee") != "holds" or epsilon is None or not is_number(epsilon):
        why = "No finite epsilon was recorded." if summary.get("noise") else "No noise was added."
        return Guarantee(False, "There is no privacy guarantee", f"{why} The results may reveal records. {risk}")
    unit, limit = _UNITS.get(summary["unit"], (f"one {summary['unit']}", ""))
    meaning = "That is too large to limit what the results reveal."
    if epsilon <= _WEAK:
        meaning = (
            f"Adding or removing {unit} makes any result at most {math.ceil(math.exp(epsilon) * 10) / 10:,g} times "
            f"more or less likely, apart from a chance of {_chance(summary['delta'])} (delta). This holds whatever "
            "else an observer knows. A smaller epsilon protects more."
        )
    sites = "one site" if sites_per_person == 1 else f"{sites_per_person} sites"
    cautions = [limit.format(sites=sites)] if limit else []
    if summary.get("epsilon_against_server") is None:
        cautions.append("The server must be trusted: there is no guarantee against whoever runs it.")
    if summary.get("engine") == "local":
        cautions.append("One machine read all the sites' data. The guarantee covers the results, and not that machine.")
    if summary.get("not_private"):
        cautions.append(f"These parts of the run's folder are not covered: {', '.join(summary['not_private'])}.")
    cautions.append("Every other run on the same data spends more.")
    headline = f"Differentially private at epsilon {rounded_up(epsilon)}, for {unit}"
    return Guarantee(epsilon <= _WEAK, headline, meaning, tuple(cautions), _observers(summary, epsilon))
