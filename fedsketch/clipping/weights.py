"""Tells which tensors of a forward pass are weights: trainable parameters, and what is derived from them alone."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsketch.clipping.parts import Derived, Root, Slab, StandIn, Terms, pull_by_autograd, real_parts
from fedsketch.sketch.factored import AimedPart, FactoredSketch, Part

_LIKE = (Tensor.type_as, Tensor.to, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as)  # read only a second's form
_TRANSPOSES = (Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__, Tensor.transpose, torch.transpose)  # type: ignore[attr-defined]


def tensors_among(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (x for x in value if isinstance(x, Tensor))


class _Known(NamedTuple):
    tensor: Tensor
    version: int
    parts: list[Part]
    roots: list[Root]  # the nearest tensors behind it whose terms need no autograd
    transpose_of: Tensor | None = None


class Weights:
    def __init__(self, parameters: Mapping[str, Tensor], sketch: FactoredSketch) -> None:
        self.parameters = parameters
        self._parts = {id(parameter): sketch.parts[name] for name, parameter in parameters.items()}
        self._derived: dict[int, _Known] = {}

    def branch(self) -> "Weights":
        """A copy, for tensors that need not outlive it."""
        other = copy.copy(self)
        other._derived = dict(self._derived)
        return other

    def parts(self, tensor: Any) -> list[Part]:
        """A trainable parameter's place in each row of the table, or a derived tensor's stand-ins, or nothing."""
        known = self._derived.get(id(tensor))
        if known is not None:
            return known.parts if known.version == tensor._version else []
        return self._parts.get(id(tensor), [])

    def transpose_of(self, tensor: Tensor) -> Tensor | None:
        """The weight that this one is, with its last two axes swapped."""
        return self._derived[id(tensor)].transpose_of if id(tensor) in self._derived and self.parts(tensor) else None

    def original(self, value: Any) -> Any:
        """The weight of which `value` is an alias, as autograd hands out for what it has saved; or else `value`."""
        if not isinstance(value, Tensor) or not value.requires_grad or self.parts(value):
            return value
        weights = (*self.parameters.values(), *(known.tensor for known in self._derived.values()))
        return next((x for x in weights if x.device == value.device and x.is_set_to(value)), value)

    def derive(self, tensor: Tensor, sources: list[Part], pull: Callable[[Tensor], Terms]) -> None:
        """For a rule that has a quicker way back than autograd."""
        self._add_root(tensor, [Derived(tensor, sources, pull)])

    def _add_root(self, tensor: Tensor, parts: list[Part]) -> None:
        self._derived[id(tensor)] = _Known(tensor, tensor._version, parts, [(tensor, parts)])

    def behind(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
        """All that a function's result differentiably depends on, if all of it is weights."""
        inputs = [x for x in tensors_among((*args, *kwargs.values())) if x.requires_grad]
        inputs = inputs[:1] if func in _LIKE and inputs and inputs[0] is args[0] else inputs
        return inputs if all(map(self.parts, inputs)) else []

    def follow(self, func: Any, inputs: list[Tensor], result: Any) -> None:
        """Marks the result as derived from `inputs`. One that was changed in place is derived anew."""
        for out in tensors_among([result]):
            if out.grad_fn is None or not out.is_floating_point() or self.parts(out):
                continue
            if len(inputs) == 1 and (slabs := self._slabs(inputs[0], out)):
                self._add_root(out, slabs)
                continue
            roots = self._roots(inputs, out)
            sources = [source for _, parts in roots for source in real_parts(parts)]
            parts: list[Part] = [Derived(out, sources, pull_by_autograd(out, roots))]
            swapped = inputs[0] if func in _TRANSPOSES and _is_transposed(inputs[0], out) else None
            self._derived[id(out)] = _Known(out, out._version, parts, roots, swapped)

    def _roots(self, inputs: list[Tensor], out: Tensor) -> list[Root]:
        each = (self._derived[id(x)].roots if id(x) in self._derived else [(x, self.parts(x))] for x in inputs)
        roots = list({id(root[0]): root for some in each for root in some}.values())
        sources = [source for _, parts in roots for source in real_parts(parts)]
        if len(set(sources)) == len(sources) and all(root is not out for root, _ in roots):
            return roots
        # A root has just been overwritten, or may lie behind another, and its gradient would then count twice.
        parameters = [self.parameters[name] for name in dict.fromkeys(source.block.name for source in sources)]
        return [(parameter, self.parts(parameter)) for parameter in parameters]

    def _slabs(self, stack: Tensor, out: Tensor) -> list[Part]:
        """Stand-ins for `out`, if it is the view `stack[index]` of a stack of matrices."""
        parts = self.parts(stack)
        if stack.dim() < 3 or out.shape != stack.shape[1:] or out.stride() != stack.stride()[1:] or not out.numel():
            return []
        if out._base is not stack or any(isinstance(p, StandIn | AimedPart) or p.block.groups > 1 for p in parts):
            return []
        index, rest = divmod(int(out.storage_offset() - stack.storage_offset()), stack.stride(0))
        return [] if rest else [Slab(out, part, index) for part in parts]


def _is_transposed(x: Tensor, out: Tensor) -> bool:
    swapped = (*x.stride()[:-2], *x.stride()[:-3:-1])
    return x.dim() > 1 and out.stride() == swapped != x.stride()
