"""Code that users name as package.module:name."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.tasks.request import DEFAULT_CLIENTS, Request


def named_object(name: str, kind: str = "function") -> Callable[..., Any]:
    module, _, attribute = name.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise FedsketchError(f"{name} is not of the form package.module:{kind}, which has no slash and no .py")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(f"{module}:")
    except ImportError as error:
        raise FedsketchError(f"cannot import {module} from {Path.cwd()} or the installed packages: {error}") from error
    for part in attribute.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise FedsketchError(f"module {module} has no {kind} {attribute}")
    return found


def load(request: Request) -> Task:
    settings = request.settings
    build = named_object(settings.task)
    parameters = inspect.signature(build).parameters
    offered = {"data_dir": settings.data_dir, "clients": settings.clients, "seed": settings.seed}
    arguments: dict[str, Any] = {key: x for key, x in offered.items() if key in parameters and x is not None}
    if settings.data_dir is not None and "data_dir" not in parameters:
        raise FedsketchError(f"data-dir has no effect on {settings.task}, which has no argument data_dir")
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in arguments and parameter.default is parameter.empty and not variadic:
            if name == "data_dir":
                raise FedsketchError(f"{settings.task} needs --data-dir")
            if name != "clients":
                raise FedsketchError(f"{settings.task} needs {name}, but is given only data_dir, clients and seed")
            arguments[name] = DEFAULT_CLIENTS
    task = build(**arguments)
    if not isinstance(task, Task):
        raise FedsketchError(f"{settings.task} must return a fedsketch.Task, not a {type(task).__name__}")
    if settings.clients not in (None, task.clients):
        raise FedsketchError(f"clients is {settings.clients}, but {settings.task} gives {task.clients}")
    if settings.model and settings.model.lower() != task.model.lower():
        raise FedsketchError(f"model has no effect on {settings.task}, which builds its own")
    return replace(task, train_size=settings.examples or task.train_size)
