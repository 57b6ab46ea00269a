"""Convolutions. A fold of the channels commutes with taking windows, so the small input is unfolded."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.recorder import Recorder, Terms, formed_terms, rule
from fedsketch.clipping.terms import Formed, wide


@rule(F.conv2d)
def conv2d(
    recorder: Recorder,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    weights, biases = recorder.parts(weight), recorder.parts(bias)
    if not (weights or biases) or input.dim() != 4 or any(part.block.groups != groups for part in weights):
        return NotImplemented
    x, size = recorder.batched(input, 4), recorder.size
    kernel, steps, gaps = weight.shape[2:], _pair(stride), _pair(dilation)
    spans = [gap * (k - 1) + 1 for k, gap in zip(kernel, gaps, strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(p, p) for p in _pair(0 if padding == "valid" else padding)]

    def terms(gradient: Tensor, *folded: Tensor) -> Terms:
        for part, a in zip(weights, folded, strict=True):
            a = F.pad(wide(a), (*margins[1], *margins[0])).unfold(2, spans[0], steps[0]).unfold(3, spans[1], steps[1])
            windows = a[..., :: gaps[0], :: gaps[1]].unflatten(1, (groups, -1)).permute(0, 1, 3, 4, 2, 5, 6)
            g = wide(part.fold(gradient, 0, 1, groups)).flatten(2).unflatten(1, (groups, -1))
            products = g @ windows.flatten(4).flatten(2, 3)
            yield part, Formed(products if len(g) == size else products.unflatten(0, (size, -1)).sum(1))
        if biases:
            yield from formed_terms(biases, wide(gradient).unflatten(0, (size, -1)).sum((1, 3, 4)))

    out = F.conv2d(x, recorder.constant(weight), recorder.constant(bias), stride, padding, dilation, groups)
    return recorder.tap(out, x, weights + biases, terms, *(part.fold(x, 1, 1, groups) for part in weights))


def _pair(value: int | Sequence[int]) -> tuple[int, ...]:
    return ((value,) * 2 if isinstance(value, int) else tuple(value) * 2)[:2]
