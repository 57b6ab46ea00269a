"""Normalisation layers. Their per-example gradients come from one pass over the input and its gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.parts import Terms, formed_terms
from fedsketch.clipping.recorder import Recorder, rule
from fedsketch.errors import FedsketchError
from fedsketch.kernels import fused
from fedsketch.kernels.reference import wide


def _for_native(x: Tensor, *parameters: Any) -> list[Any]:
    """Autocast runs normalisations in float32 on the GPU, but does not know all of their native forms."""
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        return [None if t is None else wide(t) for t in (x, *parameters)]
    return [x, *parameters]


def _over_features(
    recorder: Recorder, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, normalise: Callable
) -> Any:
    """`normalise(x, weight, bias)` returns the output, and each position's mean and inverse deviation."""
    weights, biases, size = recorder.parts(weight), recorder.parts(bias), recorder.size
    axis = recorder.batch_axis(x, len(shape), weights + biases, second=True)
    if axis is None:
        return NotImplemented

    def terms(gradient: Tensor, a: Tensor, mean: Tensor, rstd: Tensor) -> Terms:
        a, gradient = (t.reshape(size, -1, math.prod(shape)) for t in (a, gradient))
        scale, shift = fused.backend(a).affine_gradients(
            a, gradient, mean.reshape(size, -1, 1), rstd.reshape(size, -1, 1)
        )
        return [*formed_terms(weights, scale), *formed_terms(biases, shift)]

    x, weight, bias = _for_native(x, recorder.constant(weight), recorder.constant(bias))
    out, mean, rstd = normalise(x, weight, bias)
    return recorder.tap(out, x, weights + biases, terms, x, mean, rstd, axis=axis)


@rule(F.layer_norm, torch.layer_norm)
def layer_norm(
    recorder: Recorder, func: Callable, input: Tensor, normalized_shape: Sequence[int], weight: Any = None,
    bias: Any = None, eps: float = 1e-5, cudnn_enable: bool = True,
) -> Any:  # fmt: skip
    def normalise(x: Tensor, weight: Any, bias: Any) -> tuple[Tensor, ...]:
        return torch.native_layer_norm(x, normalized_shape, weight, bias, eps)

    return _over_features(recorder, input, normalized_shape, weight, bias, normalise)


@rule(F.rms_norm, torch.rms_norm)
def rms_norm(
    recorder: Recorder,
    func: Callable,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    eps: float | None = None,
) -> Any:
    def normalise(x: Tensor, weight: Any, _: None) -> tuple[Tensor, ...]:
        values, axes = wide(x.detach()), tuple(range(-len(normalized_shape), 0))
        squares = torch.linalg.vector_norm(values, dim=axes, keepdim=True).square_() / math.prod(normalized_shape)
        rstd = squares.add_(torch.finfo(values.dtype).eps if eps is None else eps).rsqrt_()
        return func(x, normalized_shape, weight, eps), torch.zeros_like(rstd), rstd

    return _over_features(recorder, input, normalized_shape, weight, None, normalise)


@rule(F.group_norm, torch.group_norm)
def group_norm(
    recorder: Recorder, func: Callable, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None,
    eps: float = 1e-5, cudnn_enabled: bool = True,
) -> Any:  # fmt: skip
    weights, biases, size = recorder.parts(weight), recorder.parts(bias), recorder.size
    if recorder.batch_axis(input, input.dim() - 1, weights + biases) is None or input.dim() < 2:
        return NotImplemented
    rows, channels = input.shape[:2]

    def terms(gradient: Tensor, a: Tensor, mean: Tensor, rstd: Tensor) -> Terms:
        a, gradient = (t.reshape(len(t), channels, -1).mT for t in (a, gradient))
        sums = fused.backend(a).affine_gradients(a, gradient, mean.view(len(a), 1, -1), rstd.view(len(a), 1, -1))
        scale, shift = sums if len(a) == size else (t.view(size, -1, channels).sum(1) for t in sums)
        return [*formed_terms(weights, scale), *formed_terms(biases, shift)]

    x, weight, bias = _for_native(input, recorder.constant(weight), recorder.constant(bias))
    if x.is_cuda or x.dim() != 4 or not x.is_contiguous(memory_format=torch.channels_last):
        x = x.contiguous()
    out, mean, rstd = torch.native_group_norm(x, weight, bias, rows, channels, math.prod(x.shape[2:]), num_groups, eps)
    return recorder.tap(out, x, weights + biases, terms, x, mean, rstd)


@rule(F.instance_norm)
def instance_norm(
    recorder: Recorder, func: Callable, input: Tensor, running_mean: Any = None, running_var: Any = None,
    weight: Any = None, bias: Any = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    if not use_input_stats:
        return _with_fixed_statistics(recorder, input, running_mean, running_var, weight, bias, eps)
    if running_mean is not None:
        return NotImplemented
    return group_norm(recorder, func, input, input.shape[1], weight, bias, eps)


@rule(F.batch_norm)
def batch_norm(
    recorder: Recorder, func: Callable, input: Tensor, running_mean: Any, running_var: Any, weight: Any = None,
    bias: Any = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    if training:
        raise FedsketchError("the model calls batch_norm, which mixes the examples of a batch: use group_norm")
    return _with_fixed_statistics(recorder, input, running_mean, running_var, weight, bias, eps)


def _with_fixed_statistics(
    recorder: Recorder, x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float
) -> Any:
    weights, biases, size = recorder.parts(weight), recorder.parts(bias), recorder.size
    if recorder.batch_axis(x, x.dim() - 1, weights + biases) is None:
        return NotImplemented
    channels, centre, rstd = x.shape[1], wide(mean), (wide(variance) + eps).rsqrt()

    def terms(gradient: Tensor, a: Tensor) -> Terms:
        a, gradient = (t.reshape(len(t), channels, -1).mT for t in (a, gradient))
        sums = fused.backend(a).affine_gradients(a, gradient, *(t.repeat(len(a), 1, 1) for t in (centre, rstd)))
        scale, shift = (t.view(size, -1, channels).sum(1) for t in sums)
        return [*formed_terms(weights, scale), *formed_terms(biases, shift)]

    out = F.batch_norm(x, mean, variance, recorder.constant(weight), recorder.constant(bias), False, 0.0, eps)
    return recorder.tap(out, x, weights + biases, terms, x)
