"""Predicts with a pretrained classifier, which reads each text or picture as it did in training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.prediction.pictures import paths_in
from fedsketch.prediction.predictor import Columns, Predictor
from fedsketch.prediction.tables import kept_texts
from fedsketch.reports import folder
from fedsketch.settings import Settings, parse
from fedsketch.tasks import images, schemas
from fedsketch.tasks.pretrained import columns, pictures, texts
from fedsketch.tasks.pretrained.examples import Examples
from fedsketch.tasks.pretrained.tuning import Tuning
from fedsketch.tasks.tables import raw
from fedsketch.tasks.tables.header import Header

_OF_THE_MODEL = ("model", "tune", "lora-rank", "context", "frozen-dtype")
_ITEMS_AT_ONCE = 256
_CPU = torch.device("cpu")


def _settings(run: Path, stored: dict[str, Any]) -> Settings:
    """The run's own copy of the network is used, if it has one."""
    own = run.absolute() / folder.PRETRAINED
    values = {name: stored[name] for name in _OF_THE_MODEL if name in stored}
    return parse(values, {"model": str(own)} if (own / "config.json").is_file() else {})


def of_run(run: Path, stored: dict[str, Any]) -> Predictor:
    if stored.get("task") == "images":
        schema = schemas.of_run(run, images.Schema)
        return _OnPictures(*pictures.tuning_and_examples(_settings(run, stored), schema, _CPU))
    if stored.get("task") != "csv" or not stored.get("label"):
        raise FedsketchError(f"{run} holds a language model: load {run / folder.PRETRAINED} with transformers")
    header = schemas.of_run(run, Header, schemas.HEADER)
    return _OnTexts(*texts.tuning_and_examples(_settings(run, stored), header.classes or (), _CPU), header.inputs[0])


class _Pretrained(Predictor):
    def __init__(self, tuning: Tuning, examples: Examples) -> None:
        super().__init__(tuning.build_model(), tuning.classes)
        self._examples = examples

    def _logits(self, items: Sequence[Any]) -> Tensor:
        pieces = (items[start : start + _ITEMS_AT_ONCE] for start in range(0, len(items), _ITEMS_AT_ONCE))
        return torch.cat(
            [torch.zeros(0, len(self.classes)), *(self.model(*self._examples.converted(x)) for x in pieces)]
        )


class _OnPictures(_Pretrained):
    def _outputs(self, data: Any, keep: Sequence[str], encoding: str | None) -> tuple[Columns, Tensor]:
        paths, names = paths_in(data, keep, encoding)
        return names, self._logits(paths)


class _OnTexts(_Pretrained):
    def __init__(self, tuning: Tuning, examples: Examples, column: str) -> None:
        super().__init__(tuning, examples)
        self._column = column

    def _outputs(self, data: Any, keep: Sequence[str], encoding: str | None) -> tuple[Columns, Tensor]:
        if not isinstance(data, Path):
            sheet = raw.from_frame(data)
            kept: dict[str, np.ndarray] = {name: data.iloc[:, sheet.column(name)].array for name in keep}
        elif data.is_dir():
            raise FedsketchError(f"{data} is a folder, and this model predicts for one table: name its file")
        else:
            sheet = raw.read_sheet(data, [self._column, *keep], encoding)
            kept = kept_texts(sheet, keep)
        blocks = sheet.blocks(keep_empty=True)
        return kept, self._logits([text for block in blocks for text in columns.texts_in(block, self._column)])
