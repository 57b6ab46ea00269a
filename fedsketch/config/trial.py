"""The server tries a task's model and loss before any client runs them, on public or made-up examples."""

import contextlib
from collections.abc import Iterator

import torch

from fedsketch.clipping.batches import Batch, mapped, take, tensors_of
from fedsketch.clipping.made_up import examples_like
from fedsketch.clipping.writes import buffers_kept
from fedsketch.config.workers import public_clipper
from fedsketch.errors import FedsketchError
from fedsketch.federation.replica import Replica
from fedsketch.problem.evaluation.outputs import evaluating
from fedsketch.problem.task import Task
from fedsketch.settings import Settings

_ROWS, _LOSS_ROWS = 4, 6


@contextlib.contextmanager
def _failure_named(rows: Batch) -> Iterator[None]:
    try:
        yield
    except (FedsketchError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        forms = ", ".join(f"{x.dtype} of shape {tuple(x.shape[1:])}" for x in tensors_of(rows))
        raise FedsketchError(
            f"the model or its loss fails on the test set, whose examples hold {forms}: {type(error).__name__}: {error}"
        ) from error


def _form(task: Task) -> Batch | None:
    """An empty batch with the shapes and types of the examples, which are public. A server may have none."""
    try:
        return take(task.test_data or task.client_data(0), slice(0))
    except Exception:
        return None


def try_out(settings: Settings, replica: Replica, task: Task) -> None:
    """Refuses a model that fails or mixes examples, and a loss that compares them."""
    model, check_loss = replica.model, task.recipe.check_loss

    def on_device(rows: Batch) -> Batch:
        return mapped(rows, lambda x: x.to(replica.device, copy=True))

    form = _form(task) if check_loss or replica.may_move_state else None
    if form and replica.may_move_state:
        replica.move_state_on(form)
    if form and check_loss:
        made_up = examples_like(form, _LOSS_ROWS, torch.Generator().manual_seed(0))
        for rows in filter(None, (task.test_data, made_up)):
            with evaluating(model), buffers_kept(model):
                check_loss(model, on_device(take(rows, slice(_LOSS_ROWS))))
    if task.test_data is None:
        return
    rows = take(task.test_data, slice(_ROWS))
    with _failure_named(rows):
        if settings.unit != "client":
            public_clipper(settings, replica, task)(on_device(rows))
        if not task.recipe.name:  # as the test set will be scored
            with torch.no_grad(), evaluating(model), buffers_kept(model):
                task.loss(model, on_device(rows))
