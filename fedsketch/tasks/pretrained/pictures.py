"""Task images with a pretrained model, which sizes and scales the pictures in its own way."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.settings import Settings
from fedsketch.tasks import images, schemas
from fedsketch.tasks.copies import warn_of_equal_files
from fedsketch.tasks.limits import require_room
from fedsketch.tasks.pictures import Pictures
from fedsketch.tasks.pretrained.backbones import ForPictures
from fedsketch.tasks.pretrained.examples import Examples
from fedsketch.tasks.pretrained.tuning import Tuning, tuning_for
from fedsketch.tasks.request import Request
from fedsketch.tasks.roster import Roster


def tuning_and_examples(settings: Settings, schema: images.Schema, device: torch.device) -> tuple[Tuning, Examples]:
    backbone = ForPictures(str(settings.model), settings.frozen_dtype)
    tuning, reader = tuning_for(backbone, schema.classes, settings, device), Pictures(schema.bits)
    like = tuning.inputs(backbone.made_up())
    return tuning, Examples(lambda path: tuning.inputs(reader.open(path)), like, Path.read_bytes)


def load(request: Request) -> Task:
    schema = schemas.resolve(request, images.Schema, images.derive)
    tuning, examples = tuning_and_examples(request.settings, schema, request.device())

    def read(folder: Path | None) -> tuple[Tensor, Tensor]:
        pictures = images.labelled(schema, folder)
        paths = [path for path, _ in pictures]
        require_room(len(paths) * examples.bytes_each, f"{len(paths):,} pictures in {folder}", "give --tune head")
        _check(paths, schema)
        return examples.places(paths), torch.tensor([label for _, label in pictures], dtype=torch.int64)

    roster = Roster[Path | None](request, partial(images.clients_in, schema), read, None, not tuning.counts_units)
    (clients, row_ids), test_data = examples.of_clients(roster), None
    if path := schemas.test_path(request):
        test_data = examples.batch(read(path))
        if not len(test_data[0]):
            raise FedsketchError(f"{path} holds no pictures")
    files = schemas.files_of(schema)
    return Task(test_data=test_data, example="a picture", files=files, **tuning.fields("", row_ids), **clients)


def _check(paths: Sequence[Path], schema: images.Schema) -> None:
    """A file that cannot be read is refused now, and not after the features of all the others."""
    reader = Pictures(schema.bits)
    warn_of_equal_files(paths)
    for path in paths:
        reader.open(path)
    reader.warn()
