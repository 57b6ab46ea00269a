"""Each example's loss, from code that computes a batch's mean, as a Hugging Face model does when it is given labels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fedsketch.clipping.batches import Batch, size_of, take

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
_SELECTIONS = (Tensor.masked_select, torch.masked_select, Tensor.index_select, torch.index_select)


def counted(targets: Tensor, losses: Tensor, ignore_index: int) -> Tensor:
    return torch.ones_like(losses) if targets.is_floating_point() else targets != ignore_index


def _selects(func: Any, args: Sequence[Any]) -> bool:
    if func is Tensor.__getitem__:
        return any(isinstance(x, Tensor) for x in (args[1] if isinstance(args[1], tuple) else args[1:]))
    return func in _SELECTIONS


class _MeanOfEachExample(TorchFunctionMode):
    """Makes the mean that one of torch's losses takes a mean for each example, whose rows must follow each other."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self._selected = WeakIdKeyDictionary()  # tensors whose rows the data have picked, any number for an example

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in BY_CLASS or func in BY_ELEMENT) and kwargs["reduction"] == "mean" and self._fits(func, *args[:2]):
            losses = func(*args, **{**kwargs, "reduction": "none"})
            counts = counted(args[1], losses, kwargs["ignore_index"]) if func in BY_CLASS else torch.ones_like(losses)
            return losses.reshape(self._size, -1).sum(1) / counts.reshape(self._size, -1).sum(1).clamp(min=1)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and (_selects(func, args) or self._is_selected(args)):
            self._selected[result] = True
        return result

    def _is_selected(self, args: Sequence[Any]) -> bool:
        return bool(self._selected) and any(isinstance(x, Tensor) and x in self._selected for x in args)

    def _fits(self, func: Any, outputs: Tensor, targets: Tensor) -> bool:
        if not targets.numel() or self._size == 1:
            return bool(targets.numel())
        if not targets.dim() or len(targets) % self._size or targets in self._selected:
            return False
        return func in BY_CLASS or outputs.shape == targets.shape


def each_example(loss_of: BatchLoss, batch: Batch) -> Tensor:
    """In one pass if the loss is made of torch's own, and otherwise in a pass for each example."""
    size = size_of(batch)
    with _MeanOfEachExample(size):
        losses = loss_of(batch)
    if size == 1:
        return losses.mean().reshape(1)
    if losses.shape == (size,):
        return losses
    del losses
    return torch.cat([each_example(loss_of, take(batch, [i])) for i in range(size)])
