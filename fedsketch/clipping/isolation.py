"""Keeps what one client or example does to a model from reaching the next."""

import contextlib
import logging
import operator
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsketch.clipping import checks
from fedsketch.clipping.dispatch import tensors_in

_DEPTH = 3  # of attributes and items below a module
_PLAIN = str | int | float | type | types.ModuleType | types.FunctionType | types.MethodType | None
_NOT_STATE = _PLAIN | nn.Module | nn.Parameter | logging.Logger
_WRITERS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__", "numpy"}
_UNSET = object()


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


class _Attributes:
    """A record of the Python state of a model's modules, which can be put back."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._slots: list[tuple[Any, str, Any]] = []
        self._seen = set(map(id, model.buffers()))
        for module in model.modules():
            self._record(vars(module), _DEPTH)

    def _record(self, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        inside: Iterable[Any] = ()
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self._arrays += [(value, value.copy())] if value.flags.writeable else []
        elif isinstance(value, dict | list | deque | set):
            self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            inside = _items(value)
        elif isinstance(value, tuple):
            inside = value
        else:
            slots = [(value, name, getattr(value, name, _UNSET)) for name in getattr(value, "__slots__", ())]
            self._slots += slots
            inside = [held for _, _, held in slots]
            if isinstance(getattr(value, "__dict__", None), dict):
                self._record(vars(value), depth)
        for item in inside if depth else ():
            if not isinstance(item, _NOT_STATE):
                self._record(item, depth - 1)

    def changes(self) -> Iterator[Callable[[], object]]:
        """For each change, what undoes it."""
        for now, before in self._containers:
            if len(now) != len(before) or (now and not all(map(operator.is_, _items(now), _items(before)))):
                yield now.clear
                yield partial(now.extend if isinstance(now, list | deque) else now.update, before)
        for array, values in self._arrays:
            if array.tobytes() != values.tobytes():
                yield partial(np.copyto, array, values)
        for owner, name, held in self._slots:
            if getattr(owner, name, _UNSET) is not held:
                yield partial(delattr, owner, name) if held is _UNSET else partial(setattr, owner, name, held)


class _FrozenWeights(TorchFunctionMode):
    """They are too large to copy for each example, so one is copied only when the model is about to write to it."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._weights = [x.data for x in weights if x.layout == torch.strided]
        self._storages = {x.untyped_storage().data_ptr() for x in self._weights}
        self.saved: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        for target in tensors_in(args[:1] or kwargs if writes else kwargs.get("out")):
            with contextlib.suppress(RuntimeError):  # sparse tensors, and those under vmap, have no storage
                if (place := target.untyped_storage().data_ptr()) in self._storages:
                    self._storages.remove(place)
                    self.saved += [(x, x.clone()) for x in self._weights if x.untyped_storage().data_ptr() == place]
        return func(*args, **kwargs)


@contextlib.contextmanager
def restored(model: nn.Module) -> Iterator[Callable[[], bool]]:
    """Whatever changes inside is put back: weights, and the modules' attributes with what lies three levels below.

    A change of a buffer is also refused. What is yielded tells whether any other state has changed so far.
    """
    state, parameters = _Attributes(model), list(model.parameters())
    frozen = [p for p in parameters if not p.requires_grad]
    bound, versions = [(x, x.data) for x in (*parameters, *state.tensors)], [(x, x._version) for x in state.tensors]
    guard = _FrozenWeights(frozen)
    try:
        for x in (*(p for p in parameters if p.requires_grad), *state.tensors):
            x.data = x.data.clone()
        with torch.enable_grad(), checks.refusing_changes(model), guard if frozen else contextlib.nullcontext():
            yield lambda: any(state.changes()) or bool(guard.saved) or any(x._version != n for x, n in versions)
    finally:
        for x, data in bound:
            x.data = data
        for weight, values in guard.saved:
            weight.copy_(values)
        for undo in list(state.changes()):
            undo()


@contextlib.contextmanager
def isolated(model: nn.Module, seed: int) -> Iterator[Callable[[], bool]]:
    """As `restored`, and torch's random draws follow `seed`."""
    device = next(p for p in model.parameters() if p.requires_grad).device
    with checks.same_draws(device), restored(model) as keeps_state:
        torch.default_generator.manual_seed(seed % 2**64)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed % 2**64)
        yield keeps_state
