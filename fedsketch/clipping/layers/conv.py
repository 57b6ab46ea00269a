"""Convolutions of every rank, and their transposes. Folding channels commutes with taking windows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.parts import Derived, Terms, formed_terms
from fedsketch.clipping.recorder import Recorder, as_multiplied, rule
from fedsketch.clipping.windows import Windows
from fedsketch.kernels.fused import Geometry
from fedsketch.kernels.reference import wide
from fedsketch.sketch.factored import AimedPart

_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_OPTIONS = {
    False: {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    True: {"bias": None, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1},
}


def _each(value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    return (tuple(value) * rank)[:rank] if isinstance(value, Sequence) else (value,) * rank


def _geometry(weight: Tensor, options: dict[str, Any], positions: Sequence[int]) -> Geometry:
    kernel, padding = tuple(weight.shape[2:]), options["padding"]
    stride, dilation = _each(options["stride"], len(kernel)), _each(options["dilation"], len(kernel))
    if padding == "same":
        padding = [gap * (size - 1) // 2 for size, gap in zip(kernel, dilation, strict=True)]
    margin = _each(0 if padding == "valid" else padding, len(kernel))
    return Geometry(kernel, stride, dilation, margin, tuple(positions), options["groups"])


@rule(F.conv1d, F.conv2d, F.conv3d, *_TRANSPOSED)
def convolution(recorder: Recorder, func: Callable, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    transposed, size = func in _TRANSPOSED, recorder.size
    options: dict[str, Any] = _OPTIONS[transposed] | dict(zip(_OPTIONS[transposed], args, strict=False)) | kwargs
    bias, groups = options.pop("bias"), options["groups"]
    weights, biases = recorder.parts(weight), recorder.parts(bias)
    folded_otherwise = any(
        part.block.groups != groups and part.hashes[0] and not isinstance(part, Derived) for part in weights
    )
    if recorder.batch_axis(input, weight.dim() - 1, weights + biases) is None or folded_otherwise:
        return NotImplemented
    input = as_multiplied(input)
    out = func(input, recorder.constant(weight), recorder.constant(bias), **options)
    # A transposed convolution's weight gradient is the plain one's with input and output gradient swapped.
    geometry = _geometry(weight, options, (input if transposed else out).shape[2:])

    def terms(gradient: Tensor, *inputs: Tensor) -> Terms:
        for part, a in zip(weights, inputs, strict=True):
            if groups > 1 and isinstance(part, AimedPart):  # a basis would mix the groups
                left, image = (a, gradient) if transposed else (gradient, a)
                yield from formed_terms([part], Windows(left, None, image, geometry, size).formed().values)
            elif transposed:
                yield part, Windows(a, None, part.fold(gradient, 1, 1, groups), geometry, size).simplest()
            else:
                yield part, Windows(part.before_hash(gradient, 1), part.hashes[0], a, geometry, size).simplest()
        if biases:
            sums = wide(gradient).sum(tuple(range(2, gradient.dim())))
            yield from formed_terms(biases, sums if len(sums) == size else sums.unflatten(0, (size, -1)).sum(1))

    inputs = recorder.folded(weights, input, 0 if transposed else 1, 1, groups)
    return recorder.tap(out, input, weights + biases, terms, *inputs)
