"""How a task turns the rows of tables into tensors, with a schema or without."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedsketch.tasks.tables import raw
from fedsketch.tasks.tables.blocks import Block, Sheet, joined

Select = Callable[[Block], Block]  # leaves out rows before they are read


def every_row(block: Block) -> Block:
    return block


class Reader(NamedTuple):
    columns: Sequence[str]  # all that a header must name
    label: str
    read: Callable[[Sequence[Sheet], Select], tuple[Tensor, ...]]
    select: Select = every_row  # for a client's own file

    def with_ids(self, column: str) -> "Reader":
        """The same reader, whose last tensor holds the id of each row's person."""

        def read(sheets: Sequence[Sheet], select: Select) -> tuple[Tensor, ...]:
            ids = [np.zeros(0, np.int64)]

            def noted(block: Block) -> Block:
                if len(block := select(block)):
                    ids.append(raw.persons_in(block, column))
                return block

            return *self.read(sheets, noted), joined(ids)

        return Reader([*self.columns, column], self.label, read, self.select)
