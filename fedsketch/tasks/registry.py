"""From a task's name to its loader."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.settings import Settings, flag_name, parse
from fedsketch.tasks.classification import DATA_SETS
from fedsketch.tasks.folders import require_usable
from fedsketch.tasks.pretrained import hub
from fedsketch.tasks.request import Request

_OF_TABLES = ("person_column", "classes", "columns", "ignore", "categorical")
_OF_TUNING = ("tune", "lora_rank", "frozen_dtype")
_OF_TEXTS = ("text_column", "prompt_column", "context")
# The module whose `load` builds the task, and which of the settings that only some tasks read it takes.
_LOADERS = {
    **dict.fromkeys(DATA_SETS, ("classification", ("partition", "redraw_partition"))),
    "shakespeare": ("shakespeare", ("windows", *_OF_TUNING)),
    "csv": (
        "tables",
        ("test_data", "schema_file", "label", "client_column", "encoding", *_OF_TABLES, *_OF_TUNING, *_OF_TEXTS),
    ),
    "images": ("images", ("test_data", "schema_file", *_OF_TUNING)),
    "text": ("text", ("test_data", "windows", "encoding", *_OF_TUNING)),
}
BUILT_IN = (*DATA_SETS, "shakespeare")  # public data
WITH_SCHEMA = ("csv", "images")
_OPTIONAL = (
    "windows", "test_data", "label", "client_column", "schema_file", "partition", "redraw_partition",
    "encoding", *_OF_TABLES, *_OF_TUNING, *_OF_TEXTS,
)  # fmt: skip


def _with_pretrained(settings: Settings) -> str | None:
    """The module that loads the task with a pretrained model, if that is another one."""
    on_tables = "pretrained.texts" if settings.label else "pretrained.documents"
    return {"csv": on_tables, "images": "pretrained.pictures"}.get(settings.task)


def load_task(
    settings: Settings,
    files: Mapping[str, bytes] = {},
    node: tuple[int, int] | None = None,
    may_hold_all: bool = True,
    site: str | None = None,
    device: Callable[[], torch.device] = torch.get_default_device,
) -> Task:
    """The task that the settings name. A client process passes the server's `Task.files`, and its place."""
    if ":" not in settings.task and settings.task not in _LOADERS:
        raise FedsketchError(f"there is no task {settings.task}: use {', '.join(_LOADERS)}, or package.module:function")
    module, takes = _LOADERS.get(settings.task, ("imported", ()))
    for name in _OPTIONAL:
        if name not in takes and getattr(settings, name) != Settings.model_fields[name].default:
            advice = ": it is for task csv" * (name in _OF_TEXTS)
            raise FedsketchError(f"{flag_name(name)} has no effect on task {settings.task}{advice}")
    if hub.is_named(settings.model):
        module = _with_pretrained(settings) or module
    elif idle := [name for name in (*_OF_TEXTS, *_OF_TUNING) if getattr(settings, name)]:
        raise FedsketchError(f"{flag_name(idle[0])} is for a pretrained model: give --model, {hub.CHOICE}")
    for path in filter(None, (settings.data_dir, settings.test_data, settings.schema_file)):
        require_usable(path)
    request = Request(settings, files, node, may_hold_all and not site, site, device)
    task: Task = import_module(f"fedsketch.tasks.{module}").load(request)
    if settings.task not in _LOADERS:
        return task
    return replace(task, recipe=replace(task.recipe, name=settings.task, own_model=task.build_model))


def without_clients(settings: Settings) -> Settings:
    """For a task on users' files: it then loads as on a server that has no client's data."""
    return settings.model_copy(update={"data_dir": None, "clients": 1, "examples": 1})


def named_task(name: str, **settings: Any) -> Task:
    """The task of `fedsketch run --task NAME`, with the settings of its data and model as keywords."""
    return load_task(parse({"task": name, **settings}))
