"""Sketches and clips per-example gradients that are already formed."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedsketch.sketch.factored import FactoredSketch

_WIDENED = {"cpu": 1 << 17, "cuda": 1 << 25}  # how many values are copied to float64 at a time
_SLACK = 1e-6  # what Opacus adds to a norm; it also exceeds all that underflow can hide


def _norms(rows: Tensor) -> Tensor:
    """In float64, where the square of a float32 can neither overflow nor underflow."""
    width = max(1, _WIDENED.get(rows.device.type, _WIDENED["cpu"]) // len(rows))
    wide = torch.empty_like(rows[:, :width], dtype=torch.float64)
    norms = [vector_norm(wide[:, : run.shape[1]].copy_(run), dim=1) for run in rows.split(width, 1)]
    return vector_norm(torch.stack(norms), dim=0)


def _scales(norms: Tensor, limits: Sequence[float], table: Tensor) -> Tensor:
    """The factors that clip, in the table's type. Rounding to the nearest could double one that is denormal."""
    kind = torch.finfo(table.dtype)
    # Each product with a factor is rounded too: by a share of itself, or where it is denormal by a fixed step.
    room = norms.new_tensor(limits)[:, None] * (1 - kind.eps) - math.sqrt(len(table)) * kind.tiny * kind.eps
    exact = (room / (norms + _SLACK)).nextafter_(norms.new_zeros(())).clamp_(0, 1)
    nearest = exact.to(table.dtype)
    return torch.where(nearest > exact, nearest.nextafter(table.new_zeros(())), nearest)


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
    for part, piece, scale in zip(parts, pieces, _scales(norms, limits, table), strict=True):
        table[part.cells].addmv_(piece.T, scale)
