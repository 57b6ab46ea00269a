"""Keeps what one client or example does to a model from reaching the next."""

import contextlib
import copy
import logging
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fedsketch.clipping import checks


def _same(now: Any, before: Any) -> bool:
    pair = (x.values() if isinstance(x, dict) else x for x in (now, before))
    return len(now) == len(before) and all(map(operator.is_, *pair))


def _is_helper(value: Any) -> bool:
    shared_by_all = type | types.ModuleType | types.FunctionType | types.MethodType | logging.Logger
    return hasattr(value, "__dict__") and not isinstance(value, Tensor | nn.Module | dict | shared_by_all)


@contextlib.contextmanager
def restored(model: nn.Module) -> Iterator[Callable[[], bool]]:
    """Inside, the weights are copies, frozen ones too. A change of a buffer is undone and refused.

    The modules' other attributes are put back, with the lists and dicts among them and the attributes of their helper
    objects. What is yielded tells whether any has changed.
    """
    owners = [vars(module) for module in model.modules()]
    helpers = {id(x): vars(x) for owner in owners for x in owner.values() if _is_helper(x)}
    owners += helpers.values()
    values = [value for owner in owners for value in owner.values()]
    containers = [(x, copy.copy(x) if x else ()) for x in (*owners, *values) if isinstance(x, dict | list)]
    loose = [(x, x._version) for x in values if isinstance(x, Tensor)]
    tensors = [(x, x.data) for x in (*model.parameters(), *(x for x, _ in loose))]

    def altered() -> list[tuple[Any, Any]]:
        return [(now, before) for now, before in containers if (now or before) and not _same(now, before)]

    try:
        for x, data in tensors:
            x.data = data.clone()
        with torch.enable_grad(), checks.refusing_changes(model):
            yield lambda: bool(altered()) or any(x._version != version for x, version in loose)
    finally:
        for x, data in tensors:
            x.data = data
        for now, before in altered():
            now.clear()
            (now.update if isinstance(now, dict) else now.extend)(before)


@contextlib.contextmanager
def isolated(model: nn.Module, seed: int) -> Iterator[Callable[[], bool]]:
    """As `restored`, and torch's random draws follow `seed`."""
    device = next(p for p in model.parameters() if p.requires_grad).device
    with checks.same_draws(device), restored(model) as keeps_state:
        torch.default_generator.manual_seed(seed % 2**64)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed % 2**64)
        yield keeps_state
