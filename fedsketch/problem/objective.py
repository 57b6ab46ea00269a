"""Evaluates an ordinary torch loss on each example alone, so that nothing is normalised across a batch."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsketch.clipping.batches import Batch
from fedsketch.errors import FedsketchError
from fedsketch.problem.metrics import Metric, checked
from fedsketch.problem.outputs import OutputFn, apart, as_rows, predict
from fedsketch.problem.scorer import Scorer

# Losses that are known to keep examples apart under reduction="none", and so need no loop.
_BY_CLASS: dict[Any, Any] = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}
_BY_ELEMENT: dict[Any, Any] = {
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}
# What a model with a single output predicts under these losses: a number, or the logit of two classes.
_ONE_OUTPUT = {nn.MSELoss: 1, nn.L1Loss: 1, nn.SmoothL1Loss: 1, nn.HuberLoss: 1, nn.BCEWithLogitsLoss: 2}


def _counted(targets: Tensor, losses: Tensor, ignore_index: int) -> Tensor:
    return torch.ones_like(losses) if targets.is_floating_point() else targets != ignore_index


class _KeepClassWeights(TorchFunctionMode):
    """Torch's mean divides by the targets' weights: for one example that cancels its weight, or is 0 / 0."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _BY_CLASS or kwargs["reduction"] != "mean":
            return func(*args, **kwargs)
        losses = func(*args, **{**kwargs, "reduction": "none"})
        return losses.sum() / _counted(args[1], losses, kwargs["ignore_index"]).sum().clamp(min=1)


class Objective:
    def __init__(self, loss_fn: OutputFn, metrics: Mapping[str, Metric]) -> None:
        if isinstance(loss_fn, type) or not callable(loss_fn):
            raise FedsketchError(
                f"loss_fn must be a function of (outputs, targets), such as nn.CrossEntropyLoss(), not {loss_fn!r}"
            )
        known = _BY_CLASS | _BY_ELEMENT
        self._loss_fn: Any = next((kind() for function, kind in known.items() if function is loss_fn), loss_fn)
        self.score = Scorer(self._own_scores, checked(metrics))
        if isinstance(self._loss_fn, nn.Module):
            if any(p.requires_grad for p in self._loss_fn.parameters()):
                raise FedsketchError("loss_fn has trainable parameters, which would not be trained: move them to model")
            self._loss_fn = copy.deepcopy(self._loss_fn)
        self.one_output = _ONE_OUTPUT.get(type(self._loss_fn))
        self._vectorised = type(self._loss_fn) in known.values()
        if self._vectorised:
            self._sums, self._loss_fn.reduction = self._loss_fn.reduction == "sum", "none"

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs, targets = predict(model, batch)
        if not isinstance(self._loss_fn, nn.BCELoss) or not isinstance(outputs, Tensor) or not outputs.dim():
            return self._losses(outputs, targets)
        # This loss raises on a NaN, and a failure would show what the example's zero contribution hides.
        return self._losses(outputs.nan_to_num(0.5), targets).masked_fill(as_rows(outputs).isnan().any(1), torch.nan)

    def _own_scores(self, model: nn.Module, batch: Batch, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": self._losses(outputs, targets)}

    def _losses(self, outputs: Any, targets: Tensor) -> Tensor:
        loss_fn = self._loss_fn
        if isinstance(loss_fn, nn.Module) and any(x.device != targets.device for x in loss_fn.buffers()):
            loss_fn.to(targets.device)
        if not self._vectorised:
            pairs = zip(apart(outputs, len(targets)), targets.split(1), strict=True)
            with _KeepClassWeights():
                return torch.stack([loss_fn(*pair).mean() for pair in pairs])
        if not isinstance(outputs, Tensor):
            raise FedsketchError(f"{loss_fn} needs a tensor from the model, not a {type(outputs).__name__}")
        if type(loss_fn) in _BY_CLASS.values():
            losses = loss_fn(outputs, targets)
            count = as_rows(_counted(targets, losses, loss_fn.ignore_index)).sum(1).clamp(min=1)
            return as_rows(losses).sum(1) / (1 if self._sums else count)
        if outputs.squeeze().shape != targets.squeeze().shape:  # broadcasting could pair different examples
            raise FedsketchError(
                f"{loss_fn} needs outputs and targets of one shape, not {tuple(outputs.shape)} and "
                f"{tuple(targets.shape)}"
            )
        losses = as_rows(loss_fn(outputs.reshape(targets.shape), targets.to(outputs.dtype)))
        return losses.sum(1) if self._sums else losses.mean(1)
