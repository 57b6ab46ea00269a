"""Finds what a forward pass writes to a model's buffers and parameters, and puts it back."""

import contextlib
import itertools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from fedsketch.clipping import checks
from fedsketch.clipping.isolation import restored
from fedsketch.errors import FedsketchError

Slot = tuple[nn.Module, str]  # a buffer or a parameter, by its module and its name there
Changes = dict[Slot, Tensor | None]

_COPIED_BYTES = 2**26  # of the smallest parameters, in a trial or a checked call
_ALWAYS_COPIED_BYTES = 2**22  # of the smallest buffers and frozen parameters, in any other call
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def held_in(slot: Slot) -> Tensor | None:
    module, name = slot
    return dict([*module._parameters.items(), *module._buffers.items()]).get(name)


def version_of(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def values_differ(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is not b
    return not (a.layout == torch.strided and torch.equal(a, b)) and checks.differ(a, b, 0)


def name_of(model: nn.Module, slots: Collection[Slot]) -> str:
    prefixes = {module: prefix for prefix, module in model.named_modules()}
    return min(f"{prefixes[module]}.{name}".lstrip(".") for module, name in slots)


class Bindings:
    """Which tensor each buffer is. A module's other attributes go with its buffers, as a cache's length must."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(module, dict(vars(module)), dict(module._buffers.items())) for module in model.modules()]
        self.buffers = {(module, name): x for module, _, own in self._modules for name, x in own.items()}

    def put_back(self) -> Changes:
        """Returns what stood in their place."""
        replaced: Changes = {}
        for module, attributes, buffers in self._modules:
            if not buffers and not len(module._buffers):
                continue
            now = dict(module._buffers.items())
            names = [name for name in now | buffers if now.get(name, self) is not buffers.get(name, self)]
            for name in names:
                replaced[module, name] = now.get(name)
                if name in buffers:
                    module._buffers[name] = buffers[name]
                else:
                    del module._buffers[name]
            if names and type(module._buffers) is dict:  # a scripted module keeps its attributes elsewhere
                mode = module.training
                vars(module).clear()
                vars(module).update(attributes, training=mode)
        return replaced


class NotUndone(FedsketchError):
    pass


def _largest(tensors: Collection[Tensor], room: int) -> set[Tensor]:
    """Those that are left when the smallest have filled so many bytes."""
    by_size = sorted(set(tensors), key=lambda x: x.nbytes)
    totals = itertools.accumulate(x.nbytes for x in by_size)
    return {x for x, total in zip(by_size, totals, strict=True) if total > room}


def _checksum(data: Tensor) -> int:
    """Of its bits, so that no rounding hides a write."""
    if type(data) is not Tensor or data.layout != torch.strided or data.itemsize not in _WORDS:
        return 0
    return int(data.view(_WORDS[data.itemsize]).sum(dtype=_WORDS[data.itemsize]))


@contextlib.contextmanager
def writes_undone(model: nn.Module, is_thorough: bool = True, lent: Collection[Slot] = ()) -> Iterator[Changes]:
    """Puts back what is written inside. What is yielded then holds the value that each such buffer or parameter had.

    A write to one that is too large to copy is refused. Unless it `is_thorough`, it misses those that go through
    `.data` to a large one, and does not look at the parameters that train, or at what is `lent` as a copy.
    """
    buffers = {(m, name): x for m in model.modules() for name, x in m._buffers.items() if x is not None}
    parameters = {(m, name): p for m in model.modules() for name, p in m._parameters.items() if p is not None}
    tensors, changes = buffers | parameters, Changes()
    if is_thorough:
        large = _largest(parameters.values(), _COPIED_BYTES)
    else:
        tensors = {slot: x for slot, x in tensors.items() if not x.requires_grad and slot not in lent}
        large = _largest(tensors.values(), _ALWAYS_COPIED_BYTES)
    starts = {x: (x.data, version_of(x)) for x in tensors.values()}
    sums = {x: _checksum(x.data) for x in large if is_thorough}
    with torch.inference_mode(False):
        copies = {x: x.detach().clone() for x in starts.keys() - large if not x.is_inference()}
    try:
        yield changes
    finally:
        lost = {x for x in large if (_checksum(starts[x][0]) != sums[x] if sums else version_of(x) != starts[x][1])}
        for slot, x in tensors.items():
            data, version = starts[x]
            is_moved = x.layout == torch.strided and not x.data.is_set_to(data) and x.numel() > 0
            if version_of(x) != version or is_moved or (x in copies and values_differ(x.data, copies[x])):
                changes[slot] = x.detach().clone()
        for x in {tensors[slot] for slot in changes}:
            x.data = starts[x][0].copy_(copies[x]) if x in copies else starts[x][0]
        if lost:
            name = name_of(model, [slot for slot, x in tensors.items() if x in lost])
            raise NotUndone(f"the forward pass changes {name!r}, which is too large to undo: do not release this model")


@contextlib.contextmanager
def undone(model: nn.Module) -> Iterator[Changes]:
    """As `writes_undone`, and also for buffers that are given another tensor."""
    bindings, changes = Bindings(model), Changes()
    try:
        with writes_undone(model) as changes:
            yield changes
    finally:
        changes |= {slot: None if x is None else x.detach() for slot, x in bindings.put_back().items()}


@contextlib.contextmanager
def left_as_found(model: nn.Module) -> Iterator[Changes]:
    """For a trial, which may leave nothing in the model: in its buffers, its parameters or its plain attributes."""
    with restored(model, with_weights=False), undone(model) as changes:
        yield changes


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Inside, the model has copies of its buffers."""
    bindings = Bindings(model)
    try:
        for (module, name), x in bindings.buffers.items():
            module._buffers[name] = None if x is None else x.clone()
        yield
    finally:
        bindings.put_back()
