"""Embeddings and bags of them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.parts import Derived, Terms
from fedsketch.clipping.recorder import Recorder, rule
from fedsketch.clipping.terms import Lookup, Outer
from fedsketch.errors import FedsketchError
from fedsketch.sketch.factored import AimedPart


def _refuse_mixing(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None or scale_grad_by_freq:
        raise FedsketchError("an embedding with max_norm or scale_grad_by_freq lets one example change another")


@rule(F.embedding)
def embedding(
    recorder: Recorder, func: Callable, input: Tensor, weight: Tensor, padding_idx: int | None = None,
    max_norm: float | None = None, norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Any:  # fmt: skip
    _refuse_mixing(max_norm, scale_grad_by_freq)
    parts, size = recorder.parts(weight), recorder.size
    if not parts or not input.numel():
        return NotImplemented
    padding = None if padding_idx is None else padding_idx % len(weight)

    def terms(gradient: Tensor, ids: Tensor) -> Terms:
        ids, g = ids.reshape(size, -1), gradient.reshape(size, -1, gradient.shape[-1])
        for part in parts:
            rows = part.fold(g, 1, -1)
            rows = rows if padding is None else rows.masked_fill((ids == padding)[..., None], 0)
            if isinstance(part, AimedPart):
                yield part, Outer(part.bases[0][ids].to(rows), rows)
            else:
                yield part, Lookup(ids, rows, part.block.folded[0], part.hashes[0])

    if input.dim() == 1:
        axis = recorder.choose_axis(parts, [0] if len(input) == size else [])
    else:
        axis = recorder.batch_axis(input, 0, parts, second=True)
    if axis is not None:
        return recorder.tap(F.embedding(input, weight.detach()), input, parts, terms, input, axis=axis)
    if isinstance(parts[0], Derived):
        return NotImplemented
    # The ids are the same for every example, as positions are.
    out, ids = F.embedding(input, weight, padding_idx), input.clone()
    recorder.derive(out, parts, lambda gradients: terms(gradients, ids.expand(size, *ids.shape)))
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
