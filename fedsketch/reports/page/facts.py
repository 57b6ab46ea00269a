"""All that a page shows, as plain data. Everything here must be public, or come from a noisy release."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stage:
    """A part of the run that spends budget."""

    name: str
    share: float  # of the budget of the units that it reads, from 0 to 1
    epsilon: float | None = None  # if it had run alone
    held_out: bool = False


@dataclass(frozen=True, kw_only=True)
class Effect:
    """What a column adds to one output of the model, as a `curve` or by `levels`."""

    curve: Sequence[tuple[float, float]] = ()  # the column's value, ascending, and the effect
    levels: Sequence[tuple[str, float]] = ()
    missing: float | None = None
    output: str = ""  # the class, where the model has an effect for each


@dataclass(frozen=True, kw_only=True)
class Column:
    name: str
    kind: str  # such as "number" or "category". The values of a "date" are days since 1 January 1970
    missing_share: float | None = None
    quantiles: Sequence[tuple[float, float]] = ()  # the share of values that lie below, ascending, and the value
    categories: Sequence[tuple[str, float]] = ()  # each with its share of the rows
    importance: float | None = None  # on any scale that the columns share
    effects: Sequence[Effect] = ()


@dataclass(frozen=True, kw_only=True)
class Facts:
    summary: Mapping[str, Any]  # summary.json. A description needs only the keys of the guarantee
    date: str
    sites: int
    site_names: Sequence[str] = ()
    statement: Sequence[str] = ()  # the paragraphs of the privacy statement; by default, the summary's
    public: Sequence[str] = ()  # what was declared public
    stages: Sequence[Stage] = ()
    # As `problem.evaluation.as_data` gives it. Without it, the page shows the summary's metrics.
    evaluation: Mapping[str, Any] | None = None
    held_out: bool = False  # whether the results come from held-out units, and not from a public test set
    label: str = ""  # the name of what is predicted
    classes: Sequence[str] = ()  # of two, the risk is that of the second
    columns: Sequence[Column] = ()
    effect_unit: str = "log odds"
