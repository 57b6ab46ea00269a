"""A spreadsheet's row of totals is no example, and would carry every other row's values."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsketch.tasks.tables.blocks import Block
from fedsketch.tasks.tables.cells import Cells, as_numpy, category, matches

TOTALS = frozenset(["total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "totaal", "totale"])
AVERAGES = frozenset(["average", "mean", "mittelwert", "moyenne"])


def rows_that_begin_with(block: Block, words: Collection[str]) -> Iterator[tuple[int, str]]:
    """The rows whose first cell that is not empty is one of the words, each with that cell."""
    rows = np.arange(len(block))
    for column in block.columns:
        if not len(rows):
            return
        cells = Cells(column.take(rows))
        wordy = ~matches(cells.texts, r"^$|[0-9]")
        wordy[wordy] = [category(text).rstrip(":") in words for text in cells.texts_at(wordy)]
        for place in np.flatnonzero(wordy[cells.codes]):
            yield rows[place], cells.texts[cells.codes[place]].as_py()
        rows = rows[as_numpy(pc.equal(cells.texts, pa.scalar("")))[cells.codes]]
