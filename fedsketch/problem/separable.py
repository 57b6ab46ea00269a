"""Finds a loss that compares examples, such as Cox's partial likelihood or a contrastive one.

Taken on one example at a time, it would silently lose those terms, and the run would spend its epsilon on noise.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fedsketch.clipping.checks import differ
from fedsketch.clipping.generators import ConstantDraws
from fedsketch.errors import FedsketchError
from fedsketch.problem.outputs import OutputFn, apart, joined

_FEW, _MANY = 3, 12  # copies of one example
_COMPARES = (
    "the loss compares examples with each other, as Cox's, a contrastive or a ranking loss does: {}. Privacy needs a "
    "loss of each example alone. For survival use a discrete-time or a parametric likelihood, and otherwise put an "
    "example's pair or negatives into that example"
)


def refuse_growth_with_copies(loss_of_copies: Callable[[int], Tensor]) -> None:
    """Copies of one example must have the mean loss of that example, or the sum. Nothing is said if the loss fails."""
    try:
        with torch.no_grad(), ConstantDraws():
            few, again, many = (float(loss_of_copies(count).mean()) for count in (_FEW, _FEW, _MANY))
    except Exception:
        return
    if not math.isfinite(few + many) or not math.isclose(few, again, rel_tol=1e-4):
        return
    if not any(math.isclose(many, factor * few, rel_tol=0.05, abs_tol=1e-6) for factor in (1, _MANY / _FEW)):
        raise FedsketchError(_COMPARES.format("it changes with the number of copies of one example"))


def _gradients(loss_fn: OutputFn, rows: Sequence[Any], targets: Tensor) -> Tensor:
    """The batch's, by each row of outputs. They are zero if the loss is not finite, as the clipper would make them."""
    rows = [tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), row) for row in rows]
    leaves = [x for x in tree_leaves(rows) if x.requires_grad]
    with torch.enable_grad(), ConstantDraws():
        loss = loss_fn(joined(rows), targets.clone()).mean()
    if not (loss.requires_grad and loss.isfinite()):
        return torch.zeros(len(rows), sum(x.numel() for x in leaves) // len(rows))
    found = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return torch.cat([x.flatten().float() for x in found]).view(len(rows), -1).nan_to_num(0, 0, 0)


def _why_nothing_alone(loss_fn: OutputFn, rows: Sequence[Any], targets: Tensor) -> str | None:
    """None if some example has a gradient when it is alone."""
    reason = "on one example it gives no gradient"
    for row, target in zip(rows, targets.split(1), strict=True):
        try:
            if _gradients(loss_fn, [row], target).any():
                return None
        except Exception as error:
            reason = f"on one example it fails, unless a squeeze() with no axis is the cause ({error})"
    return reason


def refuse_comparisons(loss_fn: OutputFn, outputs: Any, targets: Tensor) -> None:
    """For a few public or made-up examples. Nothing is said if the loss fails on them all together."""
    try:
        rows = apart(outputs, len(targets))
        together = _gradients(loss_fn, rows, targets)
        kept = len(rows) // 2
        again = _gradients(loss_fn, rows, targets)
        among_others = _gradients(loss_fn, [*rows[:kept], *rows[: len(rows) - kept]], targets)
    except Exception:
        return
    if together.any() and (reason := _why_nothing_alone(loss_fn, rows, targets)):
        raise FedsketchError(_COMPARES.format(reason))
    if differ(together, again, 1e-4) or not differ(together[:kept], among_others[:kept], 1e-3):
        return
    for row, target in zip(rows, targets.split(1), strict=True):
        refuse_growth_with_copies(lambda n, row=row, target=target: loss_fn(joined([row] * n), joined([target] * n)))  # type: ignore[misc]
    warnings.warn(
        "loss_fn is not a mean or a sum over the examples of a batch. Each example is given to it alone, so what it "
        "pools, as a root mean square or a batch's Dice score does, is that example's own, and terms that need two "
        "examples are lost",
        stacklevel=1,
    )
