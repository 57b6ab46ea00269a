"""Task images: users' own pictures, as client/class/picture."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn

from fedsketch.errors import FedsketchError
from fedsketch.problem.description import Description
from fedsketch.problem.recipe import Recipe
from fedsketch.problem.task import Task
from fedsketch.tasks import networks, schemas
from fedsketch.tasks.classification import cross_entropy, score
from fedsketch.tasks.copies import warn_of_equal_files
from fedsketch.tasks.folders import by_name, entries, files_in, key
from fedsketch.tasks.limits import require_room
from fedsketch.tasks.pictures import SUFFIXES, Pictures
from fedsketch.tasks.pretrained import hub
from fedsketch.tasks.request import Request
from fedsketch.tasks.roster import Roster

MODELS = ("cnn", "linear", "mlp")
_LARGEST_DERIVED_SIDE = 64
_Side = Annotated[int, Field(ge=1, le=1024)]


class Schema(schemas.Strict):
    classes: schemas.Names = Field(min_length=2)
    height: _Side = 32
    width: _Side = 32
    channels: Literal[1, 3] = 3
    bits: int | None = Field(None, ge=8, le=16)  # how many of a 16-bit file's are used


def load(request: Request) -> Task:
    model = request.model([*MODELS, hub.CHOICE])
    schema = schemas.resolve(request, Schema, derive)
    roster = Roster[Path | None](request, partial(clients_in, schema), partial(_read, schema), None)
    test_data = None
    if path := schemas.test_path(request):
        test_data = _read(schema, path)
        if not len(test_data[0]):
            raise FedsketchError(f"{path} holds no pictures")
    return Task(
        build_model=partial(network, model, schema),
        loss=cross_entropy,
        score=score,
        test_data=test_data,
        model=model,
        example="a picture",
        recipe=Recipe(outputs=len(schema.classes), describe=partial(_describe, schema)),
        files=schemas.files_of(schema),
        **roster.fields(),
    )


def network(model: str, schema: Schema) -> nn.Module:
    if model == "cnn":
        return networks.cnn(schema.channels, len(schema.classes))
    inputs = schema.channels * schema.height * schema.width
    return nn.Sequential(nn.Flatten(), networks.FOR_TABLES[model](inputs, len(schema.classes)))


def _folders(parent: Path) -> dict[str, Path]:
    found = entries(parent)
    for path in found:
        if not path.is_dir():
            raise FedsketchError(f"{path} is out of place: pictures go in client/class/, or in class/ for a test set")
    return by_name(found)


def clients_in(schema: Schema, root: Path) -> dict[str, Path]:
    """A folder with no third level is a single client's own. With no pictures either, its folders' names decide."""
    folders = _folders(root)
    below = [path for folder in folders.values() for path in entries(folder)]
    holds_classes = not any(map(Path.is_dir, below)) if below else folders.keys() <= set(map(key, schema.classes))
    return by_name([root]) if folders and holds_classes else folders


def labelled(schema: Schema, folder: Path | None) -> list[tuple[Path, int]]:
    labels, pictures = {key(name): label for label, name in enumerate(schema.classes)}, []
    for name, path in _folders(folder).items() if folder else ():
        if name not in labels:
            raise FedsketchError(f"{path} is not among the schema's classes {schema.classes}")
        pictures += [(file, labels[name]) for file in files_in(path, SUFFIXES)]
    return pictures


def _read(schema: Schema, folder: Path | None) -> tuple[Tensor, Tensor]:
    pictures, reader = labelled(schema, folder), Pictures(schema.bits)
    shape = len(pictures), schema.channels, schema.height, schema.width
    what = f"{len(pictures):,} pictures of {schema.width} x {schema.height} in {folder}"
    require_room(4 * math.prod(shape), what, "lower the schema's height and width")
    warn_of_equal_files(path for path, _ in pictures)
    pixels = pixels_of([path for path, _ in pictures], schema, reader)
    reader.warn()
    return scale(pixels), torch.tensor([label for _, label in pictures], dtype=torch.int64)


def pixels_of(paths: Sequence[Path], schema: Schema, reader: Pictures) -> Tensor:
    """From 0 to 255, by picture and channel, in the schema's size."""
    pixels = np.empty((len(paths), schema.channels, schema.height, schema.width), np.uint8)
    for row, path in zip(pixels, paths, strict=True):
        image = reader.open(path).convert("L" if schema.channels == 1 else "RGB")
        image = image.resize((schema.width, schema.height), Image.Resampling.BICUBIC)
        row[:] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return torch.from_numpy(pixels).float()


def scale(pixels: Tensor) -> Tensor:
    return pixels.div_(127.5).sub_(1)


def _describe(schema: Schema, model: nn.Module) -> Description:
    public = f"The size of the pictures, and the classes: {', '.join(schema.classes)}"
    return Description(classes=schema.classes, public=[public])


def derive(folder: Path) -> dict[str, Any]:
    """From public pictures: their classes, their commonest size, and whether any has colour."""
    classes = [path for _, path in sorted(_folders(folder).items())]
    forms = [(x.size, x.mode) for path in classes for x in map(Pictures().open, files_in(path, SUFFIXES))]
    if not forms:
        raise FedsketchError(f"{folder} holds no pictures in class folders")
    size = Counter(size for size, _ in forms).most_common(1)[0][0]
    width, height = (max(1, round(side * min(1, _LARGEST_DERIVED_SIDE / max(size)))) for side in size)
    channels = 1 if all(mode in ("1", "L") for _, mode in forms) else 3
    return {"classes": [path.name for path in classes], "height": height, "width": width, "channels": channels}
