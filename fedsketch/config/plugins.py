"""Finds a run's method and optimizer. A built-in name stands for a class, just as a plug-in's does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from fedsketch.errors import FedsketchError
from fedsketch.methods import Method, WorkerMethod
from fedsketch.methods.fedavg import FedAvg
from fedsketch.optim import Adam, Optimizer, Yogi
from fedsketch.settings import BUILT_IN, Settings
from fedsketch.tasks.imported import named_object

Objects = Mapping[tuple[str, str], object]  # classes and instances that were passed from Python, by setting and name
NO_OBJECTS: Objects = MappingProxyType({})
_OF_WORKERS = ("upload", "decode", "request", "answer", "reset_error")
_OF_ADAM = ("beta1", "beta2", "tau")
_OF_METHODS = (
    "compression", "rows", "top_k", "top_h", "candidates", "error_feedback", "unsketched", "unsketched_below",
)  # fmt: skip
_BASES: dict[str, type] = {"method": Method, "optimizer": Optimizer}
_ADAPTIVE: dict[type, str] = {Adam: "adam", Yogi: "yogi"}
_PLAIN = (int, float, str, type(None))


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


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _plain_attributes(instance: object) -> dict[str, object]:
    def is_plain(value: object) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, _PLAIN)

    return {name: value for name, value in vars(instance).items() if is_plain(value)}


def _name_of(given: object) -> str:
    """An object's name shows the attributes that its class alone would not give it.

    So a resumed run or a node cannot mistake it for another object of that class.
    """
    if isinstance(given, type):
        return _class_name(given)
    try:
        usual = _plain_attributes(type(given)())
    except TypeError:
        usual = {}
    own = [f"{name}={x!r}" for name, x in _plain_attributes(given).items() if name not in usual or usual[name] != x]
    return _class_name(type(given)) + (f"({', '.join(own)})" if own else "")


def with_names(values: Mapping[str, Any]) -> tuple[dict[str, Any], Objects]:
    """Keyword settings, with a name in place of a method or an optimizer that is given as an object."""
    named, objects = dict(values), {}
    for setting in BUILT_IN:
        if isinstance(given := values.get(setting, ""), str):
            continue
        kind = given if isinstance(given, type) else type(given)
        _require_subclass(setting, getattr(given, "__name__", kind.__name__), kind)
        if kind in _ADAPTIVE:  # settings can say all of it, and so every node can follow
            fields = {} if given is kind else {name: getattr(given, name) for name in _OF_ADAM}
            named = fields | named | {setting: _ADAPTIVE[kind]}
        else:
            named[setting] = _name_of(given)
            objects[setting, named[setting]] = given
    return named, objects


def _require_subclass(setting: str, name: str, kind: object) -> None:
    base = _BASES[setting]
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise FedsketchError(
            f"{setting} {name} must be a subclass of {base.__module__.rpartition('.')[0]}.{base.__name__}"
        )


def _instance(setting: str, name: str, objects: Objects) -> Any:
    given = objects.get((setting, name))
    if given is None and ("(" in name or "<locals>" in name):
        raise FedsketchError(f"{setting} {name} cannot be imported: pass that object from Python, as {setting}=")
    found = named_object(BUILT_IN[setting].get(name, name), "class") if given is None else given
    _require_subclass(setting, name, found if isinstance(found, type) else type(found))
    if not isinstance(found, type):
        return found
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise FedsketchError(f"{setting} {name} must define {' and '.join(missing)}")
    try:
        return found()
    except TypeError as error:
        raise FedsketchError(f"cannot make {setting} {name} with no arguments: {error}") from error


def method_named(name: str, objects: Objects = NO_OBJECTS) -> Method:
    method = _instance("method", name, objects)
    if not isinstance(method, WorkerMethod) and (own := [each for each in _OF_WORKERS if hasattr(method, each)]):
        raise FedsketchError(
            f"method {name} defines {own[0]}, which would work on a client's gradient before its noise: derive it "
            "from fedsketch.methods.WorkerMethod, which gets worker noise"
        )
    allowed = (*_OF_METHODS, "local_steps") if isinstance(method, FedAvg) else _OF_METHODS
    if not isinstance(method.takes, Mapping) or not set(method.takes) <= set(allowed):
        raise FedsketchError(f"the takes of method {name} must map some of these to defaults: {', '.join(allowed)}")
    return method


def choose(settings: Settings, objects: Objects = NO_OBJECTS) -> Chosen:
    """This imports the code that the settings name, so a node checks first that its operator allows it."""
    optimizer = _instance("optimizer", settings.optimizer, objects)
    if given := {name: value for name in _OF_ADAM if (value := getattr(settings, name)) is not None}:
        if not isinstance(optimizer, Adam):
            raise FedsketchError(f"{next(iter(given))} has no effect on optimizer {settings.optimizer}")
        optimizer = replace(optimizer, **given)
    return Chosen(method_named(settings.method, objects), optimizer)
