"""What a task tells the report about its model and its data. All of it is public, or comes from a noisy release."""

from collections.abc import Sequence
from dataclasses import dataclass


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
    note: str = ""  # in place of values, if there are none to show


@dataclass(frozen=True, kw_only=True)
class Description:
    label: str = ""  # the name of what is predicted
    classes: Sequence[str] = ()  # of two, the risk is that of the second
    outcome: Column | None = None  # the label's values
    columns: Sequence[Column] = ()
    units: float | None = None  # their noisy number
    public: Sequence[str] = ()  # what the task takes as public
    notes: Sequence[str] = ()  # on how to read the columns
