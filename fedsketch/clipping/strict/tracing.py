"""Watches every kernel of a pass, for any way in which one example could reach another.

A pass that never turns a value into a Python number or a shape runs the same kernels on any values. So what is seen
of those kernels on made-up examples holds for the real ones.
"""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedsketch.clipping.dispatch import KernelMode, is_random, tensors_in, without_chance
from fedsketch.clipping.parts import Unbatchable
from fedsketch.clipping.strict.kernels import leaves_a_tail

aten = torch.ops.aten
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.__repr__}
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNWRITTEN = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_CHECK_VALUES = ("binary_cross_entropy", "_linalg_check_errors", "multinomial", "bernoulli", "poisson")
_CHECK_INDICES = ("embedding", "_embedding_bag", "index", "gather", "scatter", "take", "nll_loss")  # as names begin
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _checksum(x: Tensor) -> Tensor:
    """A sum over the values' bit patterns, which is exact and takes no notice of their order."""
    bits = x.detach().view(_BITS[x.element_size()]).long()
    return (bits + 1).mul_(bits).sum().cpu()  # a plain sum would miss a place that adds one bit to whoever is in it


def _reads_values(func: Any, args: tuple) -> bool:
    if func.overloadpacket is aten.index:  # only a mask decides a shape
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1]))
    return not _READS.isdisjoint(func.tags)


def _refusable(name: str, inputs: list[Tensor]) -> list[Tensor]:
    """The inputs whose values can make a kernel raise."""
    if name.startswith(_CHECK_INDICES):
        return [x for x in inputs if not x.is_floating_point()]
    return inputs if name in _CHECK_VALUES else []


class _Influence:
    """The memory that some tensors have had a say in."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self._storages: weakref.WeakSet = weakref.WeakSet()
        self.add(sources)

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._storages.update(x.untyped_storage() for x in tensors)

    def reaches(self, tensors: Iterable[Tensor]) -> bool:
        return any(x.untyped_storage() in self._storages for x in tensors)


class Tracer(KernelMode):
    """For one pass over `examples`. It keeps a checksum of all that they affect, and the first `doubt` that it has.

    `weights` are the other tensors whose values may differ in a real pass.
    """

    def __init__(self, examples: list[Tensor], weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._size, weights = len(examples[0]), list(weights)
        self._weights = _Influence(weights)
        self._of_examples, self._variable = _Influence(examples), _Influence([*examples, *weights])
        self._of_chance = _Influence([])
        self.kernels: list[tuple[str, torch.Size]] = []
        self.checksums: list[Tensor] = []
        self.sizes: list[tuple[str, float]] = []  # of each result that the examples affect, for one example
        self.has_read = False  # whether the values have had a say in which kernels ran
        self.doubt: str | None = None
        self.uneven: str | None = None  # a kernel that leaves a few values to a scalar loop

    def note_read(self, name: str, tensors: list[Tensor]) -> None:
        if self._variable.reaches(tensors):
            self.has_read = True
            self.doubt = self.doubt or f"what the model does next depends on values that it reads with {name}"

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        inputs, name = tensors_in(args, kwargs), func.overloadpacket.__name__
        if _reads_values(func, args):
            self.note_read("item" if name == "_local_scalar_dense" else name, inputs)
        if self._of_chance.reaches(_refusable(name, inputs)):  # a pass that fails is run again, with other draws
            self.doubt = self.doubt or f"whether {name} fails may depend on random draws"
        result = without_chance(func, args, kwargs)
        outputs, draws = tensors_in(result), is_random(func, args, kwargs)
        if func._schema.is_mutable and self._weights.reaches(outputs):
            self.doubt = self.doubt or "the model writes to its own weights"
        for influence in (self._of_chance, self._variable):
            if draws or influence.reaches(inputs):
                influence.add(outputs)
        if self._of_examples.reaches(inputs):
            self._of_examples.add(outputs)
            if not func.is_view and func.overloadpacket not in _UNWRITTEN:
                self._note_results(name, outputs)
                if outputs and leaves_a_tail(name, kwargs.get("alpha", 1) != 1, inputs, outputs[0], self._size):
                    self.uneven = name
        return result

    def _note_results(self, name: str, outputs: list[Tensor]) -> None:
        if outputs and outputs[0].numel() % self._size:  # a later output may be a seed or a count
            self.doubt = self.doubt or f"{name} combines the examples of a batch, or loops over them"
        if outputs and name != "clone":  # whether a reshape must copy depends on the sizes
            self.sizes.append((name, outputs[0].numel() / self._size))
        for x in outputs:
            if x.is_floating_point() and x.numel() % self._size == 0:
                self.note(name, x)

    def note(self, name: str, result: Tensor) -> None:
        self.kernels.append((name, result.shape))
        self.checksums.append(_checksum(result))


class Exports(TorchFunctionMode):
    """Tells a tracer of the values that leave torch, which no kernel shows."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, tracer = kwargs or {}, self._tracer
        if func in _EXPORTS:
            tracer.note_read(func.__name__, [args[0]])
        if func is F.one_hot and (classes := args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) > 0:
            # Torch's own reads the labels, but only to refuse those that are out of range.
            return (args[0][..., None] == torch.arange(classes, device=args[0].device)).long()
        return func(*args, **kwargs)


def require_same_bits(first: tuple[Tracer, Tracer], second: tuple[Tracer, Tracer]) -> None:
    """Each pair has run the same examples, dealt to its two passes in another way.

    If every example's values depend on that example alone, each kernel's two checksums add up to the same.
    """
    tracers = (*first, *second)
    if any(tracer.kernels != first[0].kernels for tracer in tracers):
        raise Unbatchable("the model does not run the same kernels every time")
    for (name, _), a, b, c, d in zip(first[0].kernels, *(tracer.checksums for tracer in tracers), strict=True):
        if a + b != c + d:
            raise PlaceMatters(f"how {name} rounds an example depends on its place in the batch, or on the others")


def require_own_results(narrow: Tracer, wide: Tracer) -> None:
    """A result that does not grow with the pass belongs to several examples, even if the width divides its size."""
    for one, other in itertools.zip_longest(narrow.sizes, wide.sizes):
        if one != other:
            raise Unbatchable(f"{(one or other)[0]} combines the examples of a batch")


class PlaceMatters(Unbatchable):
    """Other kernels may mend it."""
