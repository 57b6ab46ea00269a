"""From a use of a tensor to terms on the parts of the table.

A tensor that is computed from parameters and constants alone, such as a slice of a weight or a table
of positions, is *derived*. Rules treat it as a parameter, and its terms are carried back to the real ones.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from fedsketch.clipping.terms import Formed, Term
from fedsketch.sketch.factored import Part
from fedsketch.sketch.layout import Block

Terms = Iterable[tuple[Part, Term]]


class Unbatchable(Exception):
    """The examples cannot be told apart in one pass, so each needs a pass of its own."""


class Derived(Part):
    """A derived tensor, in the guise of an unsketched parameter."""

    def __init__(self, tensor: Tensor, sources: list[Part], pull: Callable[[Tensor], Terms]) -> None:
        shape = tuple(tensor.shape)
        super().__init__(Block(sources[0].block.name, shape, shape, 1, 0), 0, 0)
        self.tensor, self.version, self.sources = tensor, tensor._version, sources
        self.pull = pull  # from its per-example gradients to a term for each source
        self.transpose_of: Tensor | None = None


def real_parts(parts: Iterable[Part]) -> Iterator[Part]:
    for part in parts:
        yield from part.sources if isinstance(part, Derived) else [part]


def real_terms(terms: Terms) -> Terms:
    """Carries the terms of derived tensors back to the parameters that they came from."""
    for part, term in terms:
        if isinstance(part, Derived):
            if part.version != part.tensor._version:
                raise Unbatchable(f"a tensor made from {part.block.name!r} is changed after its use")
            yield from part.pull(term.formed().values.view(term.size, *part.block.shape))
        else:
            yield part, term


def pull_by_autograd(
    tensor: Tensor, sources: list[Part], parameters: Mapping[str, Tensor]
) -> Callable[[Tensor], Terms]:
    def pull(gradients: Tensor) -> Terms:
        names = list(dict.fromkeys(part.block.name for part in sources))
        found = torch.autograd.grad(
            tensor, [parameters[name] for name in names], gradients.to(tensor.dtype),
            retain_graph=True, allow_unused=True, is_grads_batched=True,
        )  # fmt: skip
        for name, pulled in zip(names, found, strict=True):
            if pulled is not None:
                yield from formed_terms([part for part in sources if part.block.name == name], pulled)

    return pull


def formed_terms(parts: list[Part], gradients: Tensor) -> Terms:
    """Terms from a parameter's per-example gradients."""
    for part in parts:
        yield part, Formed(part.sketch(gradients.reshape(len(gradients), *part.block.shape)))
