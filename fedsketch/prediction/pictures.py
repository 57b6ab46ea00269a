"""Predicts for a picture, or for all the pictures under a folder."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.errors import FedsketchError
from fedsketch.prediction.predictor import Columns, Predictor
from fedsketch.tasks import cifar10, digits, idx, images, models, scatter, schemas
from fedsketch.tasks.folders import entries
from fedsketch.tasks.pictures import SUFFIXES, Pictures

Scale = Callable[[Tensor], Tensor]  # from pixels of 0..255, by picture and channel, to the model's input

_PIXELS_AT_ONCE = 2**18
# For each built-in task: the side of its pictures, their channels, and its scale.
_BUILT_IN: dict[str, tuple[int, int, Scale]] = {
    "digits": (8, 1, lambda pixels: digits.scale(pixels * (16 / 255))),
    "mnist": (28, 1, lambda pixels: idx.scale(pixels[:, 0])),
    "fashion-mnist": (28, 1, lambda pixels: idx.scale(pixels[:, 0])),
    "cifar10": (32, 3, cifar10.scale),
}


def of_run(run: Path, model: str) -> Predictor:
    if model not in images.MODELS:
        raise FedsketchError(f"{run} has the model {model!r}, which this release does not know")
    schema = schemas.of_run(run, images.Schema)
    return _OnPictures(images.network(model, schema), schema, images.scale)


def built_in(task: str, model: str) -> Predictor:
    """Its classes are known by their numbers."""
    if model not in models.BUILDERS[task]:
        raise FedsketchError(f"task {task} has no model {model!r} in this release")
    side, channels, scale = _BUILT_IN[task]
    form = {"classes": list("0123456789"), "height": side, "width": side, "channels": channels}
    if model == "scatter":
        scale = _scattered
    return _OnPictures(models.BUILDERS[task][model](), schemas.checked(images.Schema, form, task), scale)


def _scattered(pixels: Tensor) -> Tensor:
    return scatter.transform(pixels[:, 0].contiguous()).half().float()


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In order of name. A link that leads back up is not followed."""
    above |= {folder.resolve()}
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from _files_under(path, above)


def _pictures_in(folder: Path) -> list[Path]:
    files = list(_files_under(folder))
    found = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not found:
        raise FedsketchError(f"{folder} holds no pictures: no {', '.join(SUFFIXES)} file")
    if others := sorted(set(files) - set(found)):
        warnings.warn(f"{others[0]} is not a picture; {len(others)} such files are left out", stacklevel=1)
    return found


def paths_in(data: Any, keep: Sequence[str], encoding: str | None) -> tuple[list[Path], Columns]:
    """The pictures that a user asks about, and the column that names them."""
    if not isinstance(data, Path):
        raise FedsketchError(f"this model needs the path of a picture or a folder, not a {type(data).__name__}")
    if keep or encoding:
        raise FedsketchError("keep and encoding are for tables: a picture's row is named in the column `file`")
    root, paths = (data, _pictures_in(data)) if data.is_dir() else (data.parent, [data])
    return paths, {"file": np.array([path.relative_to(root).as_posix() for path in paths], object)}


class _OnPictures(Predictor):
    def __init__(self, model: nn.Module, schema: images.Schema, scale: Scale) -> None:
        super().__init__(model, schema.classes)
        self._schema, self._scale = schema, scale

    def _outputs(self, data: Any, keep: Sequence[str], encoding: str | None) -> tuple[Columns, Tensor]:
        paths, names = paths_in(data, keep, encoding)
        reader, step = (
            Pictures(self._schema.bits),
            max(_PIXELS_AT_ONCE // (self._schema.height * self._schema.width), 1),
        )
        outputs = [
            self.model(self._scale(images.pixels_of(paths[start : start + step], self._schema, reader)))
            for start in range(0, len(paths), step)
        ]
        reader.warn()
        return names, torch.cat(outputs)
