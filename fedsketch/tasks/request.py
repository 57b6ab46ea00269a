"""What a task's loader is asked for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import torch

from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings

DEFAULT_CLIENTS = 8


@dataclass(frozen=True)
class Request:
    settings: Settings
    files: Mapping[str, bytes]  # a run's stored files, which take the place of its schema
    node: tuple[int, int] | None  # (p, n) in a client process, which holds clients p, p + n, ...
    may_hold_all: bool = True  # whether that process's folder may have the other nodes' clients too
    site: str | None = None  # if the process is a site: its name. All that its folder holds is then one client's
    device: Callable[[], torch.device] = torch.get_default_device  # for work on examples before they are a batch

    def model(self, names: Collection[str]) -> str:
        """The chosen model, or the first."""
        settings = self.settings
        model = settings.model or next(iter(names))
        if model not in names:
            raise FedsketchError(f"task {settings.task} has no model {model}: use {', '.join(names)}")
        return model

    def require_examples(self, count: int) -> None:
        """Processes that share out one data set must have the same copy, or an example could have two clients."""
        if self.settings.examples not in (None, count):
            raise FedsketchError(
                f"examples is {self.settings.examples}, but task {self.settings.task} has {count} here"
            )


# What pyproject.toml's extras hold. Messages name these, since the name fedsketch on PyPI is not this project's.
EXTRAS = {"datasets": "flwr-datasets", "scatter": "kymatio", "text": "peft transformers"}


def optional(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise FedsketchError(f"{error.name} is not installed: pip install {EXTRAS[extra]}") from None
