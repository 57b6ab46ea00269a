"""Normalisation layers, whose per-example gradients are as small as their parameters."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.recorder import Recorder, Terms, formed_terms, rule
from fedsketch.clipping.terms import wide


@rule(F.layer_norm)
def layer_norm(
    recorder: Recorder,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    weights, biases = recorder.parts(weight), recorder.parts(bias)
    if not (weights or biases):
        return NotImplemented
    x = recorder.batched(input, len(normalized_shape) + 1)
    shape = (recorder.size, -1, *normalized_shape)

    def terms(gradient: Tensor, a: Tensor) -> Terms:
        g = wide(gradient).reshape(shape)
        yield from formed_terms(weights, (g * F.layer_norm(wide(a), normalized_shape, eps=eps).reshape(shape)).sum(1))
        yield from formed_terms(biases, g.sum(1))

    out = F.layer_norm(x, normalized_shape, recorder.constant(weight), recorder.constant(bias), eps)
    return recorder.tap(out, x, weights + biases, terms, x)


@rule(F.group_norm)
def group_norm(
    recorder: Recorder,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    weights, biases = recorder.parts(weight), recorder.parts(bias)
    if not (weights or biases):
        return NotImplemented
    x = recorder.batched(input, 2)
    shape = (recorder.size, len(x) // recorder.size, x.shape[1], -1)

    def terms(gradient: Tensor, a: Tensor) -> Terms:
        g = wide(gradient).reshape(shape)
        yield from formed_terms(weights, (g * F.group_norm(wide(a), num_groups, eps=eps).reshape(shape)).sum((1, 3)))
        yield from formed_terms(biases, g.sum((1, 3)))

    out = F.group_norm(x, num_groups, recorder.constant(weight), recorder.constant(bias), eps)
    return recorder.tap(out, x, weights + biases, terms, x)
