"""The modes: how a pass's terms are kept between their norms and their clipped sum."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedsketch.clipping.bounds import Bounds
from fedsketch.clipping.grouping import Group, Share
from fedsketch.clipping.passes import Pass
from fedsketch.clipping.shared import merged
from fedsketch.clipping.terms import Outer, Term
from fedsketch.sketch.factored import Part

# Whether a mode forms a term's tables and keeps them. Tables smaller than their factors always are.
# A term that stays in factors pays for its norm and again for its sum, so `auto` also forms those
# whose norm would cost most of what forming does.
FORMS: dict[str, Callable[[Term], bool]] = {
    "auto": lambda term: term.cells <= term.held or term.ghost_cost > 0.7,
    "fused": lambda term: term.cells <= term.held,
    "reweight": lambda term: term.cells <= term.held,
    "naive": lambda term: True,
}


def settle(examples: Pass, mode: str, settled: Callable[[Part, Term], None], again: bool = False) -> None:
    """A backward pass. Each part goes to `settled` as one term, as soon as its last use has been seen."""
    expected, waiting, forms = examples.uses.copy(), defaultdict(list), FORMS[mode]

    def kept(term: Term) -> Term:
        if forms(term):
            return term.formed()
        if isinstance(term, Outer):
            term.fold_now()
        return term

    def receive(part: Part, term: Term) -> None:
        waiting[part].append(kept(term))
        expected[part] -= 1
        if expected[part] == 0:
            settled(part, merged(waiting.pop(part)))

    examples.backward(receive, again)
    for part, terms in waiting.items():  # some of its uses did not reach the loss
        settled(part, merged(terms))


def as_scale(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """A float64 scale in `dtype`. One that is denormal there becomes zero, since rounding could nearly double it."""
    return exact.masked_fill(exact < torch.finfo(dtype).tiny, 0).to(dtype)


def add_clipped(examples: Pass, table: Tensor, bounds: Bounds, mode: str, floor: Tensor | None = None) -> Tensor:
    """Adds the examples' clipped sum to `table`, and returns their norms before clipping.

    An example whose norm does not reach its `floor` adds zero, and has the norm NaN.
    """
    return add_clipped_shares(examples, [(slice(None), table)], bounds, mode, floor)


def add_clipped_shares(
    examples: Pass, shares: Sequence[Share], bounds: Bounds, mode: str, floor: Tensor | None = None
) -> Tensor:
    """The same, where the examples are shared out among several tables. Each example is in one share."""
    table = shares[0][1]
    members: defaultdict[tuple[int, float], list[tuple[slice, Term]]] = defaultdict(list)
    measured: defaultdict[tuple[int, float], list[Tensor]] = defaultdict(list)

    def key_of(part: Part) -> tuple[int, float]:
        return bounds.layer_of[part.block.name], part.scale

    if mode == "reweight":
        settle(examples, mode, lambda part, term: measured[key_of(part)].append(term.squares()), again=True)
    else:
        settle(examples, mode, lambda part, term: members[key_of(part)].append((part.cells, term)))
    groups = {key: Group(members.pop(key), table.device, len(shares)) for key in list(members)}
    for key, group in groups.items():
        measured[key].extend(group.squares())

    squares = table.new_zeros(len(bounds.limits), len(examples.losses))
    for (layer, factor), pieces in measured.items():
        squares[layer].add_(torch.stack(pieces).sum(0), alpha=factor**2)
    norms = squares.sum(0).sqrt_().masked_fill_(~examples.losses.isfinite(), torch.nan)
    if floor is not None:
        norms.masked_fill_(~(norms >= floor), torch.nan)
    dropped = ~norms.isfinite()
    squares += len(table) * torch.finfo(torch.float32).tiny  # all that underflow can have hidden
    inverses = squares.double().rsqrt_()

    def scale_of(layer: int, factor: float) -> Tensor:
        exact = (bounds.limits[layer] * inverses[layer]).clamp_(max=1).mul_(factor).masked_fill_(dropped, 0)
        return as_scale(exact, table.dtype)

    scales = {key: scale_of(*key) for key in measured}

    if mode == "reweight":
        settle(
            examples,
            mode,
            lambda part, term: Group([(part.cells, term)], table.device).add_to(shares, scales[key_of(part)]),
        )
    for key, group in groups.items():
        group.add_to(shares, scales[key])
    return norms


def values_held(examples: Pass, mode: str) -> int:
    """How many values the mode keeps for each example."""
    held: list[int] = []
    settle(examples, mode, lambda _, term: held.append(term.held))
    return max(held, default=0) if mode == "reweight" else sum(held)
