"""Gathers a microbatch's terms, measures them, and adds their clipped sum to the table."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from fedsketch.clipping.recorder import Site
from fedsketch.clipping.terms import Formed, Term, merged
from fedsketch.sketch.factored import Part


class Collector:
    def __init__(self, uses: Counter[Part], form_all: bool) -> None:
        self._expected = uses.copy()
        self._form_all = form_all
        self._waiting: dict[Part, list[Term]] = {}
        self._terms: dict[Part, Term] = {}
        self._squares: list[Tensor] = []

    def receive(self, site: Site, gradient: Tensor, saved: Sequence[Tensor]) -> None:
        for part, term in site.terms(gradient, *saved):
            self.add(part, term)

    def add(self, part: Part, term: Term) -> None:
        if self._form_all or term.prefers_forming():
            term = Formed(term.formed())
        self._waiting.setdefault(part, []).append(term)
        self._expected[part] -= 1
        if self._expected[part] <= 0:
            self._settle(part)

    def _settle(self, part: Part) -> None:
        self._terms[part] = merged(self._waiting.pop(part))
        self._squares.append(self._terms[part].squares())

    def held(self) -> int:
        return sum(term.held() for term in self._terms.values())

    def finish(self, table: Tensor, losses: Tensor, max_norm: float, row_scale: float) -> Tensor:
        """Adds the clipped sum to `table`, and returns the norms before clipping."""
        for part in list(self._waiting):  # some of its uses did not reach the loss
            self._settle(part)
        norms = torch.stack([table.new_zeros(len(losses)), *self._squares]).sum(0).sqrt_().mul_(row_scale)
        norms = norms.to(table.dtype).masked_fill_(~losses.isfinite(), torch.nan)
        dropped = ~norms.isfinite()
        scale = (max_norm / norms).clamp_(max=1).mul_(row_scale).masked_fill_(dropped, 0)
        must_drop = bool(dropped.any())
        for part, term in self._terms.items():
            if must_drop:
                term.drop(dropped)
            term.add_to(table[part.cells], scale)
        return norms
