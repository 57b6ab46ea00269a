"""Finds cells in a public list of categories."""

from collections.abc import Sequence

import numpy as np

from fedsketch.tasks.folders import key
from fedsketch.tasks.tables.blocks import Block
from fedsketch.tasks.tables.cells import Cells, category, readings


class Categories:
    """A cell is the category of its own spelling. Failing that, 1.0 is 1, if only one category could be meant."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._spelled = {key(name): place for place, name in enumerate(names)}
        self._alike: dict[str, int] = {}
        self._valued: dict[float | None, int] = {None: -1}
        for place, name in enumerate(names):
            self._alike[category(name)] = -1 if category(name) in self._alike else place
            self._valued[_value(name)] = -1 if _value(name) in self._valued else place

    def places(self, cells: Cells, by_value: bool) -> np.ndarray:
        """The place of each distinct value in the list, or -1. With `by_value`, 01 and +1 are 1 too."""
        return np.array([self._place(text, by_value) for text in cells.texts.to_pylist()], np.int64)

    def _place(self, text: str, by_value: bool) -> int:
        place = self._spelled.get(key(text), self._alike.get(category(text), -1))
        return self._valued.get(_value(text), -1) if by_value and place < 0 else place

    def labels(self, block: Block, name: str) -> np.ndarray:
        """The class of each row. A row without one is refused."""
        cells = block.cells(name)
        places = self.places(cells, True)
        if (missing := cells.missing(places < 0)).any():
            raise block.error(cells.first(missing)[0], f"the label {name!r} is missing")
        if (places < 0).any():
            row, text = cells.first(places < 0)
            raise block.error(row, f"{text!r} in column {name!r} is not among the classes {self.names}")
        return places[cells.codes]


def _value(text: str) -> float | None:
    return next(iter(readings(text.strip()).values()), None)
