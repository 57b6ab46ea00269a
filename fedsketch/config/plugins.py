"""Finds a run's method and optimizer. A built-in name stands for a class, just as a plug-in's does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, TypeVar

from fedsketch.errors import FedsketchError
from fedsketch.methods import Method, WorkerMethod
from fedsketch.methods.fedavg import FedAvg
from fedsketch.optim import Adam, Optimizer
from fedsketch.settings import BUILT_IN, Settings
from fedsketch.tasks.imported import named_object

Objects = Mapping[str, object]  # classes and instances that were passed from Python, by the names in the settings
NO_OBJECTS: Objects = MappingProxyType({})
_OF_WORKERS = ("upload", "decode", "request", "answer", "reset_error")
_OF_ADAM = ("beta1", "beta2", "tau")
T = TypeVar("T")


@dataclass(frozen=True)
class Chosen:
    method: Method  # not yet bound to a model
    optimizer: Optimizer

    def computes_on_workers(self, settings: Settings) -> bool:
        """Whether a client works on its sum before it uploads it. A whole client's clip follows its local steps."""
        steps = isinstance(self.method, FedAvg) and settings.unit != "client"
        return steps or isinstance(self.method, WorkerMethod)

    def broadcasts_sketch(self, settings: Settings) -> bool:
        return not isinstance(self.method, WorkerMethod) and self.method.broadcasts_sketch(settings.top_k)


def with_names(values: Mapping[str, Any]) -> tuple[dict[str, Any], Objects]:
    """Keyword settings, with a name in place of a method or an optimizer that is given as an object."""
    named, objects = dict(values), {}
    for setting in BUILT_IN:
        if not isinstance(given := values.get(setting, ""), str):
            kind = given if isinstance(given, type) else type(given)
            named[setting] = f"{kind.__module__}:{kind.__qualname__}"
            objects[named[setting]] = given
    return named, objects


def _instance(setting: str, name: str, objects: Objects, base: type[T]) -> T:
    found = objects[name] if name in objects else named_object(BUILT_IN[setting].get(name, name), "class")
    if not issubclass(found if isinstance(found, type) else type(found), base):
        raise FedsketchError(
            f"{setting} {name} must be a subclass of {base.__module__.rpartition('.')[0]}.{base.__name__}"
        )
    try:
        return found() if isinstance(found, type) else found  # type: ignore[return-value]
    except TypeError as error:
        raise FedsketchError(f"cannot make {setting} {name} with no arguments: {error}") from error


def method_named(name: str, objects: Objects = NO_OBJECTS) -> Method:
    method = _instance("method", name, objects, Method)
    if not isinstance(method, WorkerMethod) and (own := [each for each in _OF_WORKERS if hasattr(method, each)]):
        raise FedsketchError(
            f"method {name} defines {own[0]}, which would work on a client's gradient before its noise: derive it "
            "from fedsketch.methods.WorkerMethod, which gets worker noise"
        )
    return method


def choose(settings: Settings, objects: Objects = NO_OBJECTS) -> Chosen:
    """This imports the code that the settings name, so a node checks first that its operator allows it."""
    optimizer = _instance("optimizer", settings.optimizer, objects, Optimizer)  # type: ignore[type-abstract]
    if given := {name: value for name in _OF_ADAM if (value := getattr(settings, name)) is not None}:
        if not isinstance(optimizer, Adam):
            raise FedsketchError(f"{next(iter(given))} has no effect on optimizer {settings.optimizer}")
        optimizer = replace(optimizer, **given)
    return Chosen(method_named(settings.method, objects), optimizer)
