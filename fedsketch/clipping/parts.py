"""From a use of a tensor to terms on the parts of the table.

A tensor that is computed from parameters and constants alone, such as a slice of a weight or a table
of positions, is *derived*. Rules treat it as a parameter, and its terms are carried back to the real ones.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fedsketch.clipping.slabs import Slabs
from fedsketch.clipping.terms import Formed, Term
from fedsketch.sketch.factored import Part
from fedsketch.sketch.layout import Block

Terms = Iterable[tuple[Part, Term]]
Root = tuple[Tensor, list[Part]]  # a tensor at which autograd stops, and its parts


class Unbatchable(Exception):
    """The examples cannot be told apart in one pass, so each needs a pass of its own."""


class StandIn(Part):
    """A derived tensor, in the guise of a parameter. `sources` are the real parts behind it."""

    def __init__(self, tensor: Tensor, folded: tuple[int, ...], sources: list[Part]) -> None:
        shape = tuple(tensor.shape)
        super().__init__(Block(sources[0].block.name, shape, shape, 1, 0), 0, 0)
        self.block = Block(self.block.name, shape, folded, 1, 0)
        self.tensor, self.version, self.sources = tensor, tensor._version, sources

    def require_unchanged(self) -> None:
        if self.version != self.tensor._version:
            raise Unbatchable(f"a tensor made from {self.block.name!r} is changed after its use")

    def carried(self, term: Term) -> Terms:
        """What a term of this tensor adds to the tensors that it was made from."""
        raise NotImplementedError


class Derived(StandIn):
    """Any derived tensor. Its per-example gradients are formed unsketched, and `pull` carries them back."""

    def __init__(self, tensor: Tensor, sources: list[Part], pull: Callable[[Tensor], Terms]) -> None:
        super().__init__(tensor, tuple(tensor.shape), sources)
        self._pull = pull

    def carried(self, term: Term) -> Terms:
        return self._pull(term.formed().values.view(term.size, *self.block.shape))


class Slab(StandIn):
    """`stack[index]`, as one expert's weight is. It folds as the stack does, so its terms can stay in factors."""

    def __init__(self, tensor: Tensor, stack: Part, index: int) -> None:
        super().__init__(tensor, stack.block.folded[1:], [stack])
        self.hashes, self._index = (stack.hashes[1], None), index

    def carried(self, term: Term) -> Terms:
        stack, line, sign = self.sources[0], self._index, 1
        if stack.hashes[0] is not None:
            line, sign = map(int, stack.hashes[0].locate(0, torch.tensor([line], device="cpu")))
        return [(stack, Slabs.of(term, line, sign, stack.block.folded[0]))]


def real_parts(parts: Iterable[Part]) -> Iterator[Part]:
    for part in parts:
        yield from part.sources if isinstance(part, StandIn) else [part]


def real_terms(terms: Terms) -> Terms:
    """Carries the terms of derived tensors back to the parameters that they came from."""
    for part, term in terms:
        if isinstance(part, StandIn):
            part.require_unchanged()
            yield from real_terms(part.carried(term))
        else:
            yield part, term


def pull_by_autograd(tensor: Tensor, roots: Sequence[Root]) -> Callable[[Tensor], Terms]:
    def pull(gradients: Tensor) -> Terms:
        for part in (part for _, parts in roots for part in parts if isinstance(part, StandIn)):
            part.require_unchanged()  # or autograd would take it for another tensor, and find no gradient
        found = torch.autograd.grad(
            tensor, [root for root, _ in roots], gradients.to(tensor.dtype),
            retain_graph=True, allow_unused=True, is_grads_batched=True,
        )  # fmt: skip
        for (_, parts), pulled in zip(roots, found, strict=True):
            if pulled is not None:
                yield from formed_terms(parts, pulled)

    return pull


def formed_terms(parts: list[Part], gradients: Tensor) -> Terms:
    """Terms from a parameter's per-example gradients."""
    for part in parts:
        yield part, Formed(part.sketch(gradients.reshape(len(gradients), *part.block.shape)))
