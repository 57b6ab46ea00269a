"""Attention with a learned mask, and torch's multi-head attention as the linear layers and the attention inside it."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.layers.broadcast import lacks, spread
from fedsketch.clipping.layers.linear import project
from fedsketch.clipping.recorder import Recorder, rule

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def _projected(recorder: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
    out = project(recorder, x, weight, bias, rows=rows)
    if out is not NotImplemented:
        return out
    with recorder:
        return F.linear(x, weight[rows], None if bias is None else bias[rows])


def _inputs(recorder: Recorder, a: SimpleNamespace) -> list[Tensor]:
    """The queries, keys and values, as (examples, positions, width)."""
    width, inputs = a.embed_dim_to_check, [x.transpose(0, 1) for x in (a.query, a.key, a.value)]
    if a.use_separate_proj_weight:
        with recorder:
            biases = [None] * 3 if a.in_proj_bias is None else a.in_proj_bias.chunk(3)
            return list(map(F.linear, inputs, (a.q_proj_weight, a.k_proj_weight, a.v_proj_weight), biases))
    if a.query is a.key is a.value:
        with recorder:
            return list(F.linear(inputs[0], a.in_proj_weight, a.in_proj_bias).chunk(3, -1))
    runs = [(0, 1), (1, 3)] if a.key is a.value else [(0, 1), (1, 2), (2, 3)]
    pieces = [
        _projected(recorder, inputs[i], a.in_proj_weight, a.in_proj_bias, slice(i * width, j * width)) for i, j in runs
    ]
    return [x for piece in pieces for x in piece.split(width, -1)]


def _mask(a: SimpleNamespace, queries: Tensor, extra_keys: int) -> Tensor | None:
    """Both masks as one to add to the scores."""

    def additive(mask: Tensor) -> Tensor:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=queries.dtype).masked_fill_(mask, -torch.inf)
        return F.pad(mask.to(queries.dtype), (0, extra_keys))

    masks = []
    if a.attn_mask is not None:
        masks.append(additive(a.attn_mask if a.attn_mask.dim() == 2 else a.attn_mask.unflatten(0, (len(queries), -1))))
    if a.key_padding_mask is not None:
        masks.append(additive(a.key_padding_mask)[:, None, None])
    return sum(masks[1:], masks[0]) if masks else None


@rule(F.scaled_dot_product_attention)
def scaled_dot_product(
    recorder: Recorder, func: Callable, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    """For a learned mask, such as a bias for relative positions."""
    parts = recorder.parts(attn_mask)
    if not parts or recorder.parts(query):
        return NotImplemented
    free = [axis for axis in range(query.dim() - 2) if lacks(attn_mask, query.dim(), axis)]
    axis = recorder.choose_axis(query, parts, free, free[:2], free[:1])
    if axis is None:
        return NotImplemented
    return func(query, key, value, spread(recorder, attn_mask, list(query.shape), axis, query), *args, **kwargs)


@rule(F.multi_head_attention_forward)
def attention(recorder: Recorder, func: Callable, *args: Any, **kwargs: Any) -> Any:
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    a = SimpleNamespace(**bound.arguments)
    unusual = (
        a.query.dim() != 3 or a.static_k is not None or a.static_v is not None or (a.is_causal and a.attn_mask is None)
    )
    if unusual or not any(map(recorder.parts, bound.arguments.values())):
        return NotImplemented
    q, k, v = _inputs(recorder, a)
    if a.bias_k is not None:
        with recorder:
            k, v = (torch.cat([x, extra.expand(len(x), 1, -1)], 1) for x, extra in ((k, a.bias_k), (v, a.bias_v)))
    if a.add_zero_attn:
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
    # As in torch, the causal hint replaces the mask where the fused kernel can take it.
    causal = a.is_causal and a.key_padding_mask is None and not a.need_weights
    with recorder:  # a mask may be learned
        mask = None if causal else _mask(a, q, k.shape[1] - len(a.key))
    q, k, v = (x.unflatten(2, (a.num_heads, -1)).transpose(1, 2) for x in (q, k, v))
    dropout, weights = a.dropout_p if a.training else 0.0, None
    if a.need_weights:
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        with recorder:
            scores = scores if mask is None else scores + mask
        weights = F.dropout(scores.softmax(-1), dropout)
        mixed, weights = weights @ v, weights.mean(1) if a.average_attn_weights else weights
    else:
        with recorder:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal)
    with recorder:
        out = F.linear(mixed.transpose(1, 2).flatten(2), a.out_proj_weight, a.out_proj_bias)
    return out.transpose(0, 1).contiguous(), weights
