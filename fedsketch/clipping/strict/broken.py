"""Finds, before any budget is spent, a model that would fail on every example and so train on noise alone."""

import torch
from torch import nn

from fedsketch.clipping import made_up
from fedsketch.clipping.batches import Batch, LossFn, losses_of, mapped, take, tensors_of
from fedsketch.clipping.isolation import isolated
from fedsketch.clipping.ranges import range_checks
from fedsketch.clipping.strict.tracing import Exports, Tracer
from fedsketch.errors import FedsketchError


def refuse_broken_model(model: nn.Module, loss_fn: LossFn, like: Batch) -> None:
    """Reads only the form of `like`. A failure counts if no value can have caused it, as with a wrong type or shape."""
    drawn = made_up.examples_like(like, 3, torch.Generator().manual_seed(0))
    for example in (take(drawn, [0]), drawn, mapped(drawn, torch.zeros_like), mapped(drawn, torch.ones_like)):
        tracer = Tracer(tensors_of(example), model.parameters())
        try:
            with isolated(model, 0), range_checks(tensors_of(example)[0].device), tracer, Exports(tracer):
                losses_of(model, loss_fn, example)
            return
        except FedsketchError:
            raise
        except (IndexError, torch.linalg.LinAlgError):
            return
        except Exception as error:
            if tracer.has_read:
                return
            failure = error
    forms = ", ".join(f"{x.dtype} of shape {tuple(x.shape[1:])}" for x in tensors_of(like))
    raise FedsketchError(f"the model or its loss fails on any example of {forms}: {failure}") from failure
