"""Turns a labelled data set, a partition and a model into a Task."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.problem.task import Task
from fedsketch.tasks import cifar10, digits, fashion_mnist, mnist, models, scatter
from fedsketch.tasks.partitions import partition
from fedsketch.tasks.request import DEFAULT_CLIENTS, Request

# Each module has `load` and `scale`, and its networks are in `models.BUILDERS`.
DATA_SETS = {"digits": digits, "fashion-mnist": fashion_mnist, "mnist": mnist, "cifar10": cifar10}


def cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    logits, labels = model(batch[0]), batch[1]
    return {"accuracy": logits.argmax(1) == labels, "loss": F.cross_entropy(logits, labels, reduction="none")}


def _as_floats(pixels: np.ndarray) -> Tensor:
    """NumPy asks the system for large pages, which come sooner, and torch fills them on all its threads."""
    return torch.from_numpy(np.empty(pixels.shape, np.float32)).copy_(torch.from_numpy(pixels))


def load(request: Request) -> Task:
    settings = request.settings
    source, builders = DATA_SETS[settings.task], models.BUILDERS[settings.task]
    model, clients = request.model(builders), settings.clients or DEFAULT_CLIENTS
    settings = settings.model_copy(update={"clients": clients})
    (images, labels), (test_images, test_labels) = source.load(settings.data_dir)
    request.require_examples(len(labels))
    shares = functools.lru_cache(maxsize=1)(functools.partial(partition, labels, settings))
    shares(0)  # a partition that cannot be drawn is refused now

    def examples(pixels: np.ndarray, classes: np.ndarray) -> Callable[[np.ndarray], tuple[Tensor, Tensor]]:
        features = scatter.Features(pixels, source.SHA256.values()) if model == "scatter" else None
        return lambda index: (
            features[index] if features else source.scale(_as_floats(pixels[index])),
            torch.tensor(classes[index], dtype=torch.int64),
        )

    training = examples(images, labels)

    def client_data(client: int, epoch: int = 0) -> tuple[Tensor, Tensor]:
        return training(shares(epoch)[client])

    return Task(
        build_model=builders[model],
        loss=cross_entropy,
        score=score,
        client_data=client_data,
        test_data=None if request.node else examples(test_images, test_labels)(np.arange(len(test_labels))),
        train_size=len(labels),
        clients=clients,
        model=model,
        example="a picture",
        redrawn_data=client_data if settings.redraw_partition else None,
        client_name=lambda _: settings.task,  # examples change clients from run to run
    )
