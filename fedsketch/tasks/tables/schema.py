"""What the columns of a table mean."""

from typing import Literal, Self

import pydantic
from pydantic import Field

from fedsketch.tasks.folders import key
from fedsketch.tasks.schemas import Names, Strict

FAR = 20  # scaled units: as many deviations from the mean, or 4.5 times a range's length beyond its end


class Column(Strict):
    range: tuple[float, float] | None = None
    mean: float | None = None
    deviation: float | None = Field(None, gt=0)
    missing: float | None = None  # the number that an empty cell stands for; else the mean, or the range's middle
    categories: Names | None = Field(None, min_length=1)
    others: bool | None = None  # whether values outside the categories are to be expected, and need no warning

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = set(self.model_dump(exclude_none=True))
        if given - {"missing", "others"} not in ({"range"}, {"mean", "deviation"}, {"categories"}):
            raise ValueError("give a range, or a mean and a deviation, or categories")
        if ("missing" if self.categories else "others") in given:
            raise ValueError("missing goes only with numbers, and others only with categories")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("a range goes from low to high")
        if self.missing is not None and abs(self.missing - self.scale[0]) > FAR * self.scale[1]:
            raise ValueError("missing is far off the column's scale: give a usual value")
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
        if self.target.missing is not None or self.target.others:
            raise ValueError(f"every row needs its label, so {self.label!r} takes neither missing nor others")
        return self

    @property
    def target(self) -> Column:
        return next(column for name, column in self.columns.items() if key(name) == key(self.label))

    @property
    def width(self) -> int:
        """Of the model's input."""
        return sum(column.width for column in self.features.values())

    @property
    def features(self) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if key(name) != key(self.label)}
