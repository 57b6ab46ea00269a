"""Each example's loss, from code that computes a batch's mean, as a Hugging Face model does when it is given labels."""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from fedsketch.clipping.batches import Batch, size_of, take, tensors_of
from fedsketch.clipping.dispatch import tensors_in

BatchLoss = Callable[[Batch], Tensor]  # one number for a whole batch

# Losses that are known to keep examples apart under reduction="none".
BY_CLASS: dict[Any, Any] = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}
BY_ELEMENT: dict[Any, Any] = {
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}

# Functions by name, without the underscores of an operator or of a form that works in place.
_CASTS = {"to", "type", "float", "double", "half", "long", "int", "bool", "clone", "detach", "contiguous"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "radd", "rsub", "rmul", "iadd", "isub", "imul", "idiv"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze"}
_ROW_BY_ROW = _CASTS | _ARITHMETIC | {"type_as", "pad", "clamp", "masked_fill", "where", "one_hot", "argmax", "getitem"}


def counted(targets: Tensor, losses: Tensor, ignore_index: int) -> Tensor:
    return torch.ones_like(losses) if targets.is_floating_point() else targets != ignore_index


def _is_slice_of_each_row(index: Any) -> bool:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    return isinstance(first, slice | EllipsisType) and not any(isinstance(x, Tensor | list) for x in rest)


class _MeanOfEachExample(TorchFunctionMode):
    """Makes the mean that one of torch's losses takes a mean for each example.

    That gives each example the loss that it has alone if the targets are still in the batch's order, and if the means
    then meet only each other and plain numbers. Any other tensor, such as a count of tokens, may be the whole batch's.
    """

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._size, self._has_split, self._is_mixed = size_of(batch), False, False
        self._in_order = WeakIdKeyDictionary()  # tensors that hold an equal run of values for each example, in turn
        self._means = WeakIdKeyDictionary()
        for x in tensors_of(batch):
            self._in_order[x] = True

    def is_by_example(self, losses: Tensor) -> bool:
        return losses.shape == (self._size,) and not self._is_mixed and (losses in self._means or not self._has_split)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if (func in BY_CLASS or func in BY_ELEMENT) and kwargs["reduction"] == "mean" and self._fits(func, *args[:2]):
            return self._split(func, args, kwargs)
        if self._has_split and name != "get" and any(x in self._means for x in tensors_in(args, kwargs)):
            return self._combine(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and self._keeps_order(name, args, result):
            self._in_order[result] = True
        return result

    def _keeps_order(self, name: str, args: Sequence[Any], result: Tensor) -> bool:
        sources = [x for x in args[: 3 if name == "where" else 1] if isinstance(x, Tensor) and x in self._in_order]
        if not sources or (name == "getitem" and not _is_slice_of_each_row(args[1])):
            return False
        return name in _RESHAPES or (name in _ROW_BY_ROW and result.shape[:1] == sources[0].shape[:1])

    def _fits(self, func: Any, outputs: Tensor, targets: Tensor) -> bool:
        if not targets.numel() or self._size == 1:
            return bool(targets.numel())
        if not targets.dim() or len(targets) % self._size or targets not in self._in_order:
            return False
        return func in BY_CLASS or outputs.shape == targets.shape

    def _split(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        losses = func(*args, **{**kwargs, "reduction": "none"})
        counts = counted(args[1], losses, kwargs["ignore_index"]) if func in BY_CLASS else torch.ones_like(losses)
        means = losses.reshape(self._size, -1).sum(1) / counts.reshape(self._size, -1).sum(1).clamp(min=1)
        if self._size == 1:
            return means[0]
        self._means[means] = self._has_split = True
        return means

    def _combine(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in _CASTS | _ARITHMETIC and all(x in self._means for x in tensors_in(args, kwargs)):
            if isinstance(result := func(*args, **kwargs), Tensor):
                self._means[result] = True
            return result
        self._is_mixed = True  # the pass will be thrown away, and ends with the single numbers that its code expects
        args, kwargs = tree_map_only(Tensor, lambda x: x.mean() if x in self._means else x, (args, kwargs))
        return func(*args, **kwargs)


def each_example(loss_of: BatchLoss, batch: Batch) -> Tensor:
    """In one pass if the loss is a weighted sum of torch's own, and otherwise in a pass for each example."""
    size = size_of(batch)
    with _MeanOfEachExample(batch) as means:
        losses = loss_of(batch)
    if size == 1:
        return losses.mean().reshape(1)
    if means.is_by_example(losses):
        return losses
    del losses
    return torch.cat([each_example(loss_of, take(batch, [i])) for i in range(size)])
