"""From a task's name to its loader."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.settings import Settings, flag_name, parse
from fedsketch.tasks.classification import DATA_SETS
from fedsketch.tasks.folders import require_usable
from fedsketch.tasks.request import Request

_OF_TABLES = ("person_column", "classes", "columns", "ignore", "categorical")
# The module whose `load` builds the task, and which of the settings that only some tasks read it takes.
_LOADERS = {
    **dict.fromkeys(DATA_SETS, ("classification", ("partition", "redraw_partition"))),
    "shakespeare": ("shakespeare", ("lora_rank", "windows")),
    "csv": ("tables", ("test_data", "schema_file", "label", "client_column", "encoding", *_OF_TABLES)),
    "images": ("images", ("test_data", "schema_file")),
    "text": ("text", ("test_data", "lora_rank", "windows", "encoding")),
}
BUILT_IN = (*DATA_SETS, "shakespeare")  # public data
WITH_SCHEMA = ("csv", "images")
_OPTIONAL = (
    "lora_rank", "windows", "test_data", "label", "client_column", "schema_file", "partition", "redraw_partition",
    "encoding", *_OF_TABLES,
)  # fmt: skip


def load_task(
    settings: Settings,
    files: Mapping[str, bytes] = {},
    node: tuple[int, int] | None = None,
    may_hold_all: bool = True,
    site: str | None = None,
) -> Task:
    """The task that the settings name. A client process passes the server's `Task.files`, and its place."""
    if ":" not in settings.task and settings.task not in _LOADERS:
        raise FedsketchError(f"there is no task {settings.task}: use {', '.join(_LOADERS)}, or package.module:function")
    module, takes = _LOADERS.get(settings.task, ("imported", ()))
    for name in _OPTIONAL:
        if name not in takes and getattr(settings, name) != Settings.model_fields[name].default:
            raise FedsketchError(f"{flag_name(name)} has no effect on task {settings.task}")
    for path in filter(None, (settings.data_dir, settings.test_data, settings.schema_file)):
        require_usable(path)
    request = Request(settings, files, node, may_hold_all and not site, site)
    task: Task = import_module(f"fedsketch.tasks.{module}").load(request)
    return replace(task, recipe=replace(task.recipe, name=settings.task)) if settings.task in _LOADERS else task


def without_clients(settings: Settings) -> Settings:
    """For a task on users' files: it then loads as on a server that has no client's data."""
    return settings.model_copy(update={"data_dir": None, "clients": 1, "examples": 1})


def named_task(name: str, **settings: Any) -> Task:
    """The task of `fedsketch run --task NAME`, with the settings of its data and model as keywords."""
    return load_task(parse({"task": name, **settings}))
