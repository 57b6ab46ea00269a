"""Reads the numbers of a column that must hold nothing else."""

import numpy as np

from fedsketch.errors import FedsketchError
from fedsketch.tasks.tables.blocks import Block, Doubts, Sheet
from fedsketch.tasks.tables.cells import LARGEST, Cells

_USUAL_MARKS = {",": ".", None: ".", ";": ","}  # by delimiter. Tabs and bars suggest neither


class Numbers:
    """The numbers of one sheet. Only a cell such as 1.234 or 1,234 can be read in two ways."""

    def __init__(self, sheet: Sheet, declared: str | None, doubts: Doubts) -> None:
        self._sheet, self._declared, self._doubts = sheet, declared, doubts
        self._usual = _USUAL_MARKS.get(sheet.delimiter)
        self._mark = declared or self._usual or "."
        self._assumed: tuple[int, str] | None = None  # a cell that took `_mark` on trust
        self._contrary: tuple[int, str] | None = None  # a cell that has the other mark for certain

    def read(self, block: Block, name: str, cells: Cells) -> np.ndarray:
        """The number in each row, or NaN for a missing one."""

        def first(chosen: np.ndarray) -> tuple[int, str]:
            row, text = cells.first(chosen)
            return block.lines[row], text

        own, other = cells.numbers[self._mark], cells.numbers["," if self._mark == "." else "."]
        values = np.where(np.isnan(own), other, own)
        unread = np.isnan(values)
        for bad, problem in (
            (unread & ~cells.missing(unread), "not a plain number"),
            (abs(values) > LARGEST, "too large"),
        ):
            if bad.any():
                line, text = first(bad)
                raise self._sheet.error(line, f"{text!r} in column {name!r} is {problem}")
        as_decimal, as_thousands = abs(own) < abs(other), abs(own) > abs(other)
        if self._declared is None and (unclear := as_thousands if self._usual else as_thousands | as_decimal).any():
            raise self._unclear(*first(unclear), "")
        if self._usual not in (None, self._mark) and as_thousands.any():
            raise self._unclear(*first(as_thousands), f", as this file suggests the decimal mark {self._usual!r}")
        if self._usual is None:
            problem = f"is read in thousands, as the schema's decimal mark is {self._mark!r}"
            self._doubts.add(block, name, cells, as_thousands, problem, "cells may be 1000 times too large")
        if not self._assumed and (doubtful := as_decimal | as_thousands).any():
            self._assumed = first(doubtful)
        if not self._contrary and (contrary := np.isnan(own) & ~unread).any():
            self._contrary = first(contrary)
        if self._assumed and self._contrary:
            raise self._unclear(*self._assumed, ", as line {} has {!r}".format(*self._contrary))
        return values[cells.codes]

    def _unclear(self, line: int, cell: str, evidence: str) -> FedsketchError:
        return self._sheet.error(
            line,
            f"{cell!r} may hold a decimal mark or a thousands separator{evidence}: write every number without "
            'separators and with one mark, and put decimal = "." or "," in the schema if that is not enough',
        )
