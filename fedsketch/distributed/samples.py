"""Sketches and clips per-example gradients that are already formed."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedsketch.sketch.factored import FactoredSketch

_RUN = 4096  # torch's float32 norm loses small terms along a longer run
_SLACK = 1e-6  # what Opacus adds to a norm


def _norms(rows: Tensor) -> Tensor:
    whole = rows.shape[1] // _RUN
    runs, rest = rows[:, : whole * _RUN].unflatten(1, (whole, _RUN)), rows[:, whole * _RUN :]
    return vector_norm(torch.cat([vector_norm(runs, dim=2), vector_norm(rest, dim=1, keepdim=True)], 1).double(), dim=1)


def add_clipped(table: Tensor, sketch: FactoredSketch, samples: Sequence[Tensor], limits: Sequence[float]) -> None:
    """Adds each example's own table, clipped to one limit or to one for each parameter. A non-finite one adds zero."""
    if len(samples[0]) == 0:
        return
    parts = [part for (part,) in sketch.parts.values()]
    pieces = [part.sketch(sample).to(table) for part, sample in zip(parts, samples, strict=True)]
    norms = torch.stack([_norms(piece) for piece in pieces])
    finite = norms.isfinite().all(0)
    if not finite.all():
        pieces, norms = [piece[finite] for piece in pieces], norms[:, finite]
    if len(limits) == 1:
        norms = vector_norm(norms, dim=0).expand_as(norms)
    scales = (norms.new_tensor(limits)[:, None] / (norms + _SLACK)).clamp_(max=1).to(table)
    for part, piece, scale in zip(parts, pieces, scales, strict=True):
        table[part.cells].addmv_(piece.T, scale)
