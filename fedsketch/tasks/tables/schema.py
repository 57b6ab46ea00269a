"""What the columns of a table mean."""

from typing import Literal, Self

import pydantic
from pydantic import Field

from fedsketch.tasks.folders import key
from fedsketch.tasks.schemas import Names, Strict


class Column(Strict):
    range: tuple[float, float] | None = None
    mean: float | None = None
    deviation: float | None = Field(None, gt=0)
    categories: Names | None = Field(None, min_length=1)

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        if set(self.model_dump(exclude_none=True)) not in ({"range"}, {"mean", "deviation"}, {"categories"}):
            raise ValueError("give a range, or a mean and a deviation, or categories")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("a range goes from low to high")
        return self

    @property
    def width(self) -> int:
        return len(self.categories) if self.categories else 1

    @property
    def scale(self) -> tuple[float, float]:
        """What is subtracted, and what then divides. A range becomes -2..2."""
        if self.range:
            return sum(self.range) / 2, (self.range[1] - self.range[0]) / 4
        assert self.mean is not None and self.deviation is not None
        return self.mean, self.deviation


class Schema(Strict):
    label: str
    decimal: Literal[".", ","] | None = None
    columns: dict[str, Column]

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        names = set(map(key, self.columns))
        if len(names) != len(self.columns):
            raise ValueError("two columns have one name")
        if key(self.label) not in names or len(names) < 2:
            raise ValueError(f"columns must describe the label {self.label!r} and at least one more")
        if self.target.categories and self.target.width < 2:
            raise ValueError(f"the label {self.label!r} needs at least two classes")
        return self

    @property
    def target(self) -> Column:
        return next(column for name, column in self.columns.items() if key(name) == key(self.label))

    @property
    def features(self) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if key(name) != key(self.label)}
