"""Keeps what one client or example does to a model from reaching the next."""

import contextlib
import itertools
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

from fedsketch.clipping import checks

_DEPTH = 3  # of attributes and items below a module
_PLAIN = str | int | float | type | types.ModuleType | types.FunctionType | types.MethodType | None
_NOT_STATE = _PLAIN | logging.Logger
_UNSET = object()


def _items(container: Any) -> Iterable[Any]:
    return itertools.chain(container, container.values()) if isinstance(container, dict) else container


def _slot_names(value: Any) -> list[str]:
    classes = [kind for kind in type(value).__mro__ if "__slots__" in vars(kind)]
    return [name for kind in classes for name, x in vars(kind).items() if isinstance(x, types.MemberDescriptorType)]


class _Attributes:
    """A record of the Python state of a model's modules, which can be put back."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._slots: list[tuple[Any, str, Any]] = []
        self._seen = set(map(id, (*model.parameters(), *model.buffers())))
        self._record_below(model)

    def _record_below(self, model: nn.Module) -> None:
        level: list[Any] = list(model.modules())
        for _ in range(_DEPTH + 1):  # level by level, so that each object is met at its least depth
            below: list[Any] = []
            for value in level:
                if id(value) not in self._seen:
                    self._seen.add(id(value))
                    below += self._record(value)
            level = [x for x in below if not isinstance(x, _NOT_STATE) and id(x) not in self._seen]
            for module in (x for x in level if isinstance(x, nn.Module)):  # not registered, as in a plain list
                self._record_below(module)

    def _record(self, value: Any) -> Iterable[Any]:
        """Returns what lies directly in it."""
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
            slots = [(value, name, getattr(value, name, _UNSET)) for name in _slot_names(value)]
            self._slots += slots
            own = getattr(value, "__dict__", None)
            self._containers += [(own, dict(own))] if isinstance(own, dict) else []
            inside = [*(held for _, _, held in slots), *(own.values() if isinstance(own, dict) else ())]
        return inside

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


@contextlib.contextmanager
def restored(model: nn.Module, with_weights: bool = True) -> Iterator[Callable[[], bool]]:
    """Whatever changes inside is put back: weights, buffers, and the modules' attributes with three levels below.

    What is yielded tells whether any of it has changed so far, but for a write to a weight's `.data`.
    """
    state = _Attributes(model)
    others = [x for x in (*model.buffers(), *state.tensors) if not x.is_inference()]
    bound = [(x, x.data) for x in (*(model.parameters() if with_weights else ()), *others)]
    loose, versions = [(x, x._version, x.data) for x in others], [(p, p._version) for p in model.parameters()]
    try:
        for x, data in bound:  # frozen weights too, since there is no sure way to see a write coming
            x.data = data.clone()
        with torch.enable_grad():
            yield (
                lambda: (
                    any(state.changes())
                    or any(p._version != version for p, version in versions)
                    or any(x._version != version or checks.differ(x.data, data, 0) for x, version, data in loose)
                )
            )
    finally:
        for x, data in bound:
            x.data = data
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
