"""All that a page shows, as plain data. Everything here must be public, or come from a noisy release."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedsketch.problem.description import Column


@dataclass(frozen=True)
class Stage:
    """A part of the run that spends budget."""

    name: str
    share: float  # of the budget of the units that it reads, from 0 to 1
    epsilon: float | None = None  # if it had run alone
    held_out: bool = False


@dataclass(frozen=True, kw_only=True)
class Facts:
    summary: Mapping[str, Any]  # summary.json. A description needs only the keys of the guarantee
    date: str
    sites: int
    site_names: Sequence[str] = ()
    sites_per_person: int = 1
    statement: Sequence[str] = ()  # the paragraphs of the privacy statement; by default, the summary's
    public: Sequence[str] = ()  # what was declared public
    stages: Sequence[Stage] = ()
    # As `problem.evaluation.as_data` gives it. Without it, the page shows the summary's metrics.
    evaluation: Mapping[str, Any] | None = None
    held_out: bool = False  # whether the results come from held-out units, and not from a public test set
    label: str = ""  # the name of what is predicted
    classes: Sequence[str] = ()  # of two, the risk is that of the second
    outcome: Column | None = None  # the label's values
    columns: Sequence[Column] = ()
    units: float | None = None  # how many the columns were counted on, with noise
    notes: Sequence[str] = ()  # on how to read the columns
    effect_unit: str = "log odds"
