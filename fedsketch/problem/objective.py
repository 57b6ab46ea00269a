"""Evaluates an ordinary torch loss on each example alone, so that nothing is normalised across a batch."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from fedsketch.clipping.batches import Batch, take
from fedsketch.clipping.state import moving_state, refuse_memory
from fedsketch.errors import FedsketchError
from fedsketch.kernels.reference import wide
from fedsketch.problem.hugging_face import is_causal, is_hugging_face, next_tokens
from fedsketch.problem.metrics import Metric, checked
from fedsketch.problem.outputs import OutputFn, apart, as_rows, inputs_for, predict
from fedsketch.problem.own_loss import BY_CLASS, BY_ELEMENT, counted, each_example
from fedsketch.problem.scorer import Scorer
from fedsketch.problem.separable import refuse_comparisons, refuse_growth_with_copies

# What a model with a single output predicts under these losses: a number, or the logit of two classes.
_ONE_OUTPUT = {nn.MSELoss: 1, nn.L1Loss: 1, nn.SmoothL1Loss: 1, nn.HuberLoss: 1, nn.BCEWithLogitsLoss: 2}


class _KeepClassWeights(TorchFunctionMode):
    """Torch's mean divides by the targets' weights: for one example that cancels its weight, or is 0 / 0."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in BY_CLASS or kwargs["reduction"] != "mean":
            return func(*args, **kwargs)
        losses = func(*args, **{**kwargs, "reduction": "none"})
        return losses.sum() / counted(args[1], losses, kwargs["ignore_index"]).sum().clamp(min=1)


def _refuse_state(loss_fn: nn.Module, outputs: Any, targets: Tensor) -> None:
    """Only the model's state is held, so a loss's own would pass from each example to the next."""
    leaves, form = tree_flatten(outputs)

    def loss(module: nn.Module, batch: Batch) -> Tensor:
        return module(tree_unflatten(batch[:-1], form), batch[-1])

    if all(isinstance(x, Tensor) and x.shape[:1] == targets.shape[:1] for x in leaves):
        moving_state(loss_fn, loss, (*leaves, targets))
        refuse_memory(loss_fn, loss, (*leaves, targets), is_held=False)


class Objective:
    def __init__(self, loss_fn: OutputFn, metrics: Mapping[str, Metric]) -> None:
        if isinstance(loss_fn, type) or not callable(loss_fn):
            raise FedsketchError(
                f"loss_fn must be a function of (outputs, targets), such as nn.CrossEntropyLoss(), not {loss_fn!r}"
            )
        known = BY_CLASS | BY_ELEMENT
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
        self.check_loss = None if self._vectorised else self._refuse_comparisons

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs, targets = predict(model, batch)
        if not isinstance(self._loss_fn, nn.BCELoss) or not isinstance(outputs, Tensor) or not outputs.dim():
            return self._losses(model, batch, outputs, targets)
        # This loss raises on a NaN, and a failure would show what the example's zero contribution hides.
        losses = self._losses(model, batch, outputs.nan_to_num(0.5), targets)
        return losses.masked_fill(as_rows(outputs).isnan().any(1), torch.nan)

    def _own_scores(self, model: nn.Module, batch: Batch, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": self._losses(model, batch, outputs, targets)}

    def _on(self, device: torch.device) -> Any:
        if isinstance(self._loss_fn, nn.Module) and any(x.device != device for x in self._loss_fn.buffers()):
            self._loss_fn.to(device)
        return self._loss_fn

    def _refuse_comparisons(self, model: nn.Module, rows: Batch) -> None:
        try:
            with torch.no_grad():
                outputs, targets = predict(model, rows)
        except Exception:  # the rows may be made up
            return
        loss_fn = self._on(targets.device)
        if isinstance(loss_fn, nn.Module):
            _refuse_state(loss_fn, outputs, targets)
        with _KeepClassWeights():
            # Made-up numbers are seldom whole, as a flag for an event must be.
            for some in (targets, targets.round()) if targets.is_floating_point() else (targets,):
                refuse_comparisons(loss_fn, outputs, some)

    def _losses(self, model: nn.Module, batch: Batch, outputs: Any, targets: Tensor) -> Tensor:
        loss_fn = self._on(targets.device)
        if not self._vectorised:
            pairs = zip(apart(outputs, len(targets)), targets.split(1), strict=True)
            with _KeepClassWeights():
                return torch.stack([loss_fn(*pair).mean() for pair in pairs])
        if not isinstance(outputs, Tensor):
            raise FedsketchError(f"{loss_fn} needs a tensor from the model, not a {type(outputs).__name__}")
        outputs = wide(outputs)
        if type(loss_fn) in BY_CLASS.values():
            return self._class_losses(model, batch, outputs, targets)
        if outputs.squeeze().shape != targets.squeeze().shape:  # broadcasting could pair different examples
            raise FedsketchError(
                f"{loss_fn} needs outputs and targets of one shape, not {tuple(outputs.shape)} and "
                f"{tuple(targets.shape)}"
            )
        losses = as_rows(loss_fn(outputs.reshape(targets.shape), targets.to(outputs.dtype)))
        return losses.sum(1) if self._sums else losses.mean(1)

    def _class_losses(self, model: nn.Module, batch: Batch, logits: Tensor, targets: Tensor) -> Tensor:
        loss_fn, size = self._loss_fn, len(targets)
        if size == 1 and logits.dim() == 1:  # the model squeezed it
            logits = logits.unsqueeze(0)
        if not targets.is_floating_point():
            targets = (targets.squeeze(1) if logits.dim() == 2 and targets.dim() == 2 else targets).long()
            if logits.dim() == 3 and logits.shape[:2] == targets.shape and is_hugging_face(model):
                targets = next_tokens(batch, targets, loss_fn.ignore_index) if is_causal(model) else targets
                logits, targets = logits.flatten(0, 1), targets.flatten()
            elif logits.dim() > 2 and logits.shape[:-1] == targets.shape != (size, *logits.shape[2:]):
                raise FedsketchError(
                    f"{loss_fn} needs the classes on the second axis, and the logits of an example have the shape "
                    f"{tuple(logits.shape[1:])}: transpose them in loss_fn, and for a causal language model shift them"
                )
        losses = loss_fn(logits, targets)
        count = counted(targets, losses, loss_fn.ignore_index).reshape(size, -1).sum(1).clamp(min=1)
        return losses.reshape(size, -1).sum(1) / (1 if self._sums else count)


class OwnObjective:
    """For a model that returns its loss when it is given `labels`, as Hugging Face's do."""

    one_output = None

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self.score = Scorer(lambda model, batch, *_: {"loss": self.loss(model, batch)}, checked(metrics))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return each_example(partial(_mean_loss, model), batch)

    def check_loss(self, model: nn.Module, rows: Batch) -> None:
        refuse_growth_with_copies(lambda count: _mean_loss(model, take(rows, [0] * count)))


def _mean_loss(model: nn.Module, batch: Batch) -> Tensor:
    args, kwargs, targets = inputs_for(model, batch)
    outputs = model(*args, **kwargs, labels=targets)
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
    if not isinstance(loss, Tensor):
        raise FedsketchError("the model returns no 'loss' when it is given labels, so it needs a loss_fn")
    return loss
