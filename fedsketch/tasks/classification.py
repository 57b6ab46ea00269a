"""Turns a labelled data set, a partition and a model into a Task."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.errors import FedsketchError
from fedsketch.protocol.settings import Settings
from fedsketch.protocol.task import Task
from fedsketch.tasks import digits, fashion_mnist, models
from fedsketch.tasks.partitions import partition

_DATA = {"digits": digits, "fashion-mnist": fashion_mnist}


def cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    logits, labels = model(batch[0]), batch[1]
    return {"accuracy": logits.argmax(1) == labels, "loss": F.cross_entropy(logits, labels, reduction="none")}


def load_task(settings: Settings) -> Task:
    if settings.task not in _DATA:
        raise FedsketchError(f"there is no task {settings.task}: use {', '.join(_DATA)}")
    source, builders = _DATA[settings.task], models.BUILDERS[settings.task]
    model, clients = settings.model or next(iter(builders)), settings.clients or 8
    if model not in builders:
        raise FedsketchError(f"task {settings.task} has no model {model}: use {', '.join(builders)}")
    settings = settings.model_copy(update={"clients": clients})
    (images, labels), (test_images, test_labels) = source.load(settings.data_dir)
    shares = functools.lru_cache(maxsize=1)(functools.partial(partition, labels, settings))
    shares(0)  # a partition that cannot be drawn is refused now

    def examples(pixels: object, classes: object) -> tuple[Tensor, Tensor]:
        return source.scale(torch.tensor(pixels, dtype=torch.float32)), torch.tensor(classes, dtype=torch.int64)

    def client_data(client: int, epoch: int = 0) -> tuple[Tensor, Tensor]:
        share = shares(epoch)[client]
        return examples(images[share], labels[share])

    return Task(
        build_model=builders[model],
        loss=cross_entropy,
        score=score,
        client_data=client_data,
        test_data=examples(test_images, test_labels),
        train_size=len(labels),
        clients=clients,
        model=model,
        redrawn_data=client_data if settings.redraw_partition else None,
    )
