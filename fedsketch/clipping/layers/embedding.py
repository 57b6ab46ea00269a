"""Embeddings, bags of them, and other tables whose lines are looked up."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.parts import StandIn, Terms, formed_terms
from fedsketch.clipping.recomputation import not_recomputed
from fedsketch.clipping.recorder import Recorder, rule
from fedsketch.clipping.terms import Lookup, Outer
from fedsketch.errors import FedsketchError
from fedsketch.kernels.reference import wide
from fedsketch.sketch.factored import AimedPart

_READS_PER_LINE, _NARROW = 4, 64  # where a table is summed column by column, as a bias for each head is


def _refuse_mixing(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None or scale_grad_by_freq:
        raise FedsketchError("an embedding with max_norm or scale_grad_by_freq lets one example change another")


@rule(F.embedding)
def embedding(
    recorder: Recorder, func: Callable, input: Tensor, weight: Tensor, padding_idx: int | None = None,
    max_norm: float | None = None, norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Any:  # fmt: skip
    _refuse_mixing(max_norm, scale_grad_by_freq)
    return look_up(recorder, weight, input, padding_idx)


def _summed_by_line(ids: Tensor, gradient: Tensor, height: int) -> Tensor:
    """(examples, height, width), for a table that is read far more often than it has lines."""
    columns = wide(gradient).mT
    return columns.new_zeros(*columns.shape[:2], height).scatter_add_(2, ids[:, None].expand_as(columns), columns).mT


def look_up(recorder: Recorder, weight: Tensor, ids: Tensor, padding_idx: int | None = None) -> Any:
    """`weight[ids]`, for a weight of any rank and ids that are not negative."""
    parts, size, line = recorder.parts(weight), recorder.size, weight.shape[1:]
    if not parts or not ids.numel() or not weight.numel() or any(part.block.groups != 1 for part in parts):
        return NotImplemented
    height, padding = len(weight), None if padding_idx is None else padding_idx % len(weight)

    def terms(gradient: Tensor, ids: Tensor) -> Terms:
        ids = ids.reshape(size, -1).long()
        g = gradient.reshape(*ids.shape, line.numel())
        g = g if padding is None else g.masked_fill((ids == padding)[..., None], 0)
        if g.is_cpu and ids.shape[1] >= _READS_PER_LINE * height and line.numel() <= _NARROW:
            yield from formed_terms(parts, _summed_by_line(ids, g, height))
            return
        for part in parts:
            rows = part.fold(g.unflatten(2, line), 1, 2).flatten(2) if line else g
            if isinstance(part, AimedPart):
                yield part, Outer(part.bases[0][ids].to(rows), rows)
            else:
                yield part, Lookup(ids, rows, part.block.folded[0], part.hashes[0])

    def read(table: Tensor) -> Tensor:
        return F.embedding(ids, table, padding_idx) if table.dim() == 2 else table[ids]

    if ids.dim() == 1 and size > 1:  # a longer list may hold more of some examples than of others
        axis = recorder.choose_axis(ids, parts, [0], [0], [])
    else:
        axis = recorder.batch_axis(ids, 0, parts, second=True)
    if axis is not None:
        return recorder.tap(read(weight.detach()), ids, parts, terms, ids, axis=axis)
    if isinstance(parts[0], StandIn):
        return NotImplemented
    # The ids are the same for every example, as positions are.
    with not_recomputed():
        out, same = read(weight), ids.clone()
    recorder.weights.derive(out, parts, lambda gradients: terms(gradients, same.expand(size, *same.shape)))
    return out


@rule(F.embedding_bag)
def embedding_bag(
    recorder: Recorder, func: Callable, input: Tensor, weight: Tensor, offsets: Tensor | None = None,
    max_norm: float | None = None, norm_type: float = 2.0, scale_grad_by_freq: bool = False, mode: str = "mean",
    sparse: bool = False, per_sample_weights: Tensor | None = None, include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:  # fmt: skip
    """The bags are padded to one length, looked up as an embedding, and reduced."""
    _refuse_mixing(max_norm, scale_grad_by_freq)
    if not recorder.parts(weight) or not input.numel() or input.is_nested or (input.dim() == 1) == (offsets is None):
        return NotImplemented
    ids, factors, present = input, per_sample_weights, torch.ones_like(input, dtype=torch.bool)
    if offsets is not None:
        edges = offsets if include_last_offset else F.pad(offsets, (0, 1), value=len(input))
        at = edges[:-1, None] + torch.arange(max(1, int(edges.diff().max())), device=input.device)
        present, at = at < edges[1:, None], at.clamp(max=len(input) - 1)
        ids, factors = input[at], None if factors is None else factors[at]
    if len(ids) % recorder.size:
        return NotImplemented
    if padding_idx is not None:
        present = present & (ids != padding_idx % len(weight))
    rows = embedding(recorder, F.embedding, ids.masked_fill(~present, 0).view(recorder.size, -1), weight)
    rows, absent = rows.view(*ids.shape, -1), ~present[..., None]
    if mode == "max":
        return rows.masked_fill(absent, -torch.inf).max(1).values.masked_fill(absent.all(1), 0)
    if factors is not None:
        rows = rows * factors.masked_fill(~present, 0)[..., None]
    total = rows.masked_fill(absent, 0).sum(1)
    return total if mode == "sum" else total / present.sum(1, keepdim=True).clamp(min=1)
