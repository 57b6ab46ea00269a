"""Predicts for the rows of a table, which are read as the training's were."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.errors import FedsketchError
from fedsketch.prediction.predictor import Columns, Predictor
from fedsketch.tasks import networks, schemas
from fedsketch.tasks.folders import key
from fedsketch.tasks.tables import raw, without_schema
from fedsketch.tasks.tables.additive import Additive, grid
from fedsketch.tasks.tables.blocks import Sheet
from fedsketch.tasks.tables.cells import as_numpy, as_text
from fedsketch.tasks.tables.features import features
from fedsketch.tasks.tables.header import Header
from fedsketch.tasks.tables.schema import Schema

_ROWS_AT_ONCE = 2**14
_NONE = "none"  # a category here, which pandas reads as a missing value


def of_run(run: Path, model: str) -> Predictor:
    if model == without_schema.MODEL:
        return _WithoutSchema(schemas.of_run(run, Header, schemas.HEADER))
    if model not in networks.FOR_TABLES:
        raise FedsketchError(f"{run} has the model {model!r}, which this release does not know")
    return _WithSchema(schemas.of_run(run, Schema), model)


class _OnTables(Predictor):
    def __init__(self, model: nn.Module, classes: Sequence[str] | None, inputs: Sequence[str]) -> None:
        super().__init__(model, classes)
        self._inputs = list(inputs)

    @abstractmethod
    def _on(self, sheet: Sheet) -> Tensor: ...

    @abstractmethod
    def _tell_none_from_missing(self) -> list[str]:
        """The columns in which the text None and a missing value give different predictions."""

    def _outputs(self, data: Any, keep: Sequence[str], encoding: str | None) -> tuple[Columns, Tensor]:
        if not isinstance(data, Path):
            return self._on_frame(data, keep)
        if data.is_dir():
            raise FedsketchError(f"{data} is a folder, and this model predicts for one table: name its file")
        sheet = raw.read_sheet(data, [*self._inputs, *keep], encoding)
        return kept_texts(sheet, keep), self._on(sheet)

    def _on_frame(self, frame: Any, keep: Sequence[str]) -> tuple[Columns, Tensor]:
        sheet = raw.from_frame(frame)
        columns = {name: frame.iloc[:, sheet.column(name)] for name in (*self._inputs, *keep)}
        for name in self._tell_none_from_missing():
            if columns[name].isna().any() and not (columns[name].astype(str).str.lower() == _NONE).any():
                warnings.warn(
                    f"column {name!r} has gaps, and the model knows a category None, which pandas reads as a gap: "
                    "read the file with keep_default_na=False, or pass its path",
                    stacklevel=1,
                )
        return {name: columns[name].array for name in keep}, self._on(sheet)


def kept_texts(sheet: Sheet, names: Sequence[str]) -> Columns:
    """The cells as the file spells them, so that an id such as 007 stays one."""
    places = {name: sheet.column(name) for name in names}
    parts = {name: [np.empty(0, object)] for name in places}
    for block in sheet.blocks(keep_empty=True) if places else ():
        for name, place in places.items():
            parts[name].append(as_numpy(as_text(block.columns[place])))
    return {name: np.concatenate(each) for name, each in parts.items()}


class _WithoutSchema(_OnTables):
    model: Additive

    def __init__(self, header: Header) -> None:
        super().__init__(without_schema.build_model(header), header.classes, header.inputs)

    def _knows(self, code: int) -> Tensor:
        """For each column, whether the model has an effect for this code."""
        return torch.isin(torch.arange(len(self._inputs)), self.model.column[self.model.code == code])

    def _knows_none(self) -> Tensor:
        return self._knows(raw.hash_of(_NONE) % grid.CODES)

    def _tell_none_from_missing(self) -> list[str]:
        both = self._knows_none() & self._knows(grid.IS_MISSING)
        return [name for name, is_so in zip(self._inputs, both.tolist(), strict=True) if is_so]

    def _warn_of_texts(self, table: raw.RawTable) -> None:
        """In a column that held only numbers, a text may be a unit, a note or a slip."""
        numbers, texts, _ = self.model.kind_shares.T
        odd = table.numbers.isnan() & (table.hashes != 0) & (numbers > 0) & (texts == 0)
        if odd.any():
            row, column = odd.nonzero()[0].tolist()
            warnings.warn(
                f"{int(odd.sum())} cell(s) hold text where the model expects a number or a date, and count as "
                f"unknown. The first is in column {self._inputs[column]!r}, in row {row + 1} below the header",
                stacklevel=1,
            )

    def _on(self, sheet: Sheet) -> Tensor:
        table = raw.read(sheet, self._inputs, keep_empty=True)
        self._warn_of_texts(table)
        # Where the training saw None and no gaps, a gap is a None that pandas or another program has dropped.
        dropped = (table.hashes == 0) & self._knows_none() & ~self._knows(grid.IS_MISSING)
        return self.model(table.numbers, table.hashes.masked_fill_(dropped, raw.hash_of(_NONE)))


class _WithSchema(_OnTables):
    def __init__(self, schema: Schema, model: str) -> None:
        network = networks.FOR_TABLES[model](schema.width, schema.target.width)
        super().__init__(network, schema.target.categories, list(schema.features))
        self._schema = schema

    def _tell_none_from_missing(self) -> list[str]:
        return [name for name, column in self._schema.features.items() if _NONE in map(key, column.categories or ())]

    def _on(self, sheet: Sheet) -> Tensor:
        outputs = torch.cat([self.model(rows) for rows in features(self._schema, sheet).split(_ROWS_AT_ONCE)])
        if self.classes:
            return outputs
        centre, unit = self._schema.target.scale
        return outputs[:, 0].double() * unit + centre
