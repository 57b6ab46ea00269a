"""Takes a pass's terms to float64 before they are measured or summed."""

import torch
from torch import Tensor

from fedsketch.clipping import modes
from fedsketch.clipping.passes import Pass
from fedsketch.clipping.terms import Formed, Outer, Term
from fedsketch.sketch.factored import Part


def in_float64(examples: Pass, which: slice | Tensor) -> dict[Part, Formed | Outer]:
    """The backward pass. It gives the examples that `which` picks, in terms that have nothing left to cancel.

    Products that are summed over positions can cancel, and a norm found from their factors then differs from that of
    their rounded sum. So such a term is formed first. A single outer product has the product of its factors' norms.
    """
    terms: dict[Part, Formed | Outer] = {}

    def widen(part: Part, term: Term) -> None:
        if isinstance(term, Outer) and term.positions == 1:
            terms[part] = Outer(term.left[which].double(), term.right[which].double())
        else:
            terms[part] = Formed(term.formed().values[which].double())

    with torch.autocast(examples.losses.device.type, enabled=False):
        modes.settle(examples, "fused", widen)
    return terms
