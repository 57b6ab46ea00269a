"""Linear layers, on inputs of any rank."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.recorder import Recorder, Terms, formed_terms, rule
from fedsketch.clipping.terms import Outer, wide


@rule(F.linear)
def linear(recorder: Recorder, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    weights, biases = recorder.parts(weight), recorder.parts(bias)
    if not (weights or biases) or weight.dim() != 2:
        return NotImplemented
    x, size = recorder.batched(input, 2), recorder.size

    def terms(gradient: Tensor, *folded: Tensor) -> Terms:
        g = gradient.reshape(size, -1, gradient.shape[-1])
        for part, a in zip(weights, folded, strict=True):
            yield part, Outer(part.fold(g, 0, -1), a.reshape(size, -1, a.shape[-1]))
        if biases:
            yield from formed_terms(biases, g[:, 0] if g.shape[1] == 1 else wide(g).sum(1))

    out = F.linear(x, recorder.constant(weight), recorder.constant(bias))
    return recorder.tap(out, x, weights + biases, terms, *(part.fold(x, 1, -1) for part in weights))
