"""Finds, before any budget is spent, a model that would fail on every example and so train on noise alone."""

import contextlib
import re

import torch
from torch import nn

from fedsketch.clipping import made_up
from fedsketch.clipping.batches import Batch, LossFn, losses_of, mapped, tensors_of
from fedsketch.clipping.isolation import isolated
from fedsketch.clipping.ranges import range_checks
from fedsketch.clipping.strict.tracing import Exports, Tracer
from fedsketch.errors import FedsketchError

_ABOUT_VALUES = re.compile(r"(?<!Dimension )out of (range|bounds)|between 0 and 1|Class values|linalg")


def _failure(model: nn.Module, loss_fn: LossFn, batch: Batch, tracer: Tracer | None = None) -> Exception | None:
    """What a forward and a backward pass raise. A refusal of ours is passed on."""
    try:
        with contextlib.ExitStack() as stack:
            for context in (isolated(model, 0), range_checks(tensors_of(batch)[0].device)):
                stack.enter_context(context)
            for mode in (tracer, Exports(tracer)) if tracer else ():
                stack.enter_context(mode)
            loss = losses_of(model, loss_fn, batch).sum()
            if loss.requires_grad:
                torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    except FedsketchError:
        raise
    except Exception as error:
        return error
    return None


def refuse_broken_model(model: nn.Module, loss_fn: LossFn, like: Batch, usual: int) -> None:
    """Reads only the form of `like`. `usual` is how many examples a pass will have, as the model may insist.

    A failure counts if no value can have caused it, as with a wrong type or shape.
    """
    random, failures = torch.Generator().manual_seed(0), []
    batches = [made_up.examples_like(like, size, random) for size in (min(usual, 1024), 1)]
    for batch in (*batches, mapped(batches[0], torch.zeros_like), mapped(batches[0], torch.ones_like)):
        failure = _failure(model, loss_fn, mapped(batch, torch.clone))
        if failure is None or _ABOUT_VALUES.search(str(failure)):
            return
        tracer = Tracer(tensors_of(batch), model.parameters())
        if str(_failure(model, loss_fn, batch, tracer)) != str(failure) or tracer.has_read:
            return
        failures.append(failure)
    forms = ", ".join(f"{x.dtype} of shape {tuple(x.shape[1:])}" for x in tensors_of(like))
    raise FedsketchError(f"the model or its loss fails on any example of {forms}: {failures[0]}") from failures[0]
