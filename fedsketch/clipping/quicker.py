"""Two of `torch.nn.functional`'s functions, by CPU kernels of torch's that are quicker than those it would choose.

Which kernel runs depends on the size of the pass, so the strict clipper does not use these.
"""

import functools
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_PRODUCTS = 1 << 25  # a new shape costs oneDNN about a millisecond
_LEAST_ROWS = 64  # it also copies the weight
_LEAST_POOLED, _LEAST_CHANNELS = 1 << 16, 16


@functools.cache
def _onednn_beats_mkl() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and so takes about twice as long as oneDNN."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    libraries = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return libraries and "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _are_plain(*tensors: Tensor) -> bool:
    ordinary = all(
        type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided
        for x in tensors
    )
    return ordinary and not torch.is_autocast_enabled("cpu") and torch._C._functorch.maybe_current_level() is None


class _Linear(torch.autograd.Function):
    """For a weight and a bias that need no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight  # to save it would make a checkpoint run its last layer again
        bias = None if bias is None else bias.contiguous()
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(gradient, ctx.weight.T, None), None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    large = x.numel() * weight.shape[0] >= _LEAST_PRODUCTS and x.numel() >= _LEAST_ROWS * weight.shape[1]
    if large and x.shape[-1] == weight.shape[1] and torch.backends.mkldnn.enabled and _onednn_beats_mkl():
        fixed = [weight] if bias is None else [weight, bias]
        if _are_plain(x, *fixed) and not any(each.requires_grad for each in fixed):
            return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _MaxPool(torch.autograd.Function):
    """Only the forward kernel for channels that lie side by side uses vectors. It finds the same places."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, options: tuple) -> Tensor:
        out, places = F.max_pool2d_with_indices(x.contiguous(memory_format=torch.channels_last), *options)
        ctx.options = options
        ctx.save_for_backward(x, places.contiguous())
        return out.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, places = ctx.saved_tensors
        return torch.ops.aten.max_pool2d_with_indices_backward(gradient, x, *ctx.options, places), None


def max_pool2d(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False,
    return_indices: Literal[False] = False,
) -> Tensor:  # fmt: skip
    options = kernel_size, stride or kernel_size, padding, dilation, ceil_mode
    large = x.dim() == 4 and x.shape[1] >= _LEAST_CHANNELS and x.numel() >= _LEAST_POOLED
    if large and _are_plain(x) and x.is_contiguous():
        return _MaxPool.apply(x, options)
    return F.max_pool2d(x, *options, return_indices=return_indices)
