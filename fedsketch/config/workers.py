"""Builds what a client process computes with: its query, and the worker that adds the noise."""

import math
from collections.abc import Sequence
from functools import partial

from fedsketch.clipping import Clipper
from fedsketch.clipping.batches import Batch
from fedsketch.clipping.state import refuse_state_of_examples
from fedsketch.clipping.strict import StrictClipper, refuse_broken_model, whole_tiles
from fedsketch.federation.replica import Replica
from fedsketch.federation.worker import Operator, SteppingWorker, Worker
from fedsketch.privacy import rules
from fedsketch.problem.task import Task
from fedsketch.queries.base import Query
from fedsketch.queries.data import ClientData, FeatureData
from fedsketch.queries.gradients import Gradients, SharedGradients, StrictGradients, UnclippedGradients
from fedsketch.queries.local_training import LocalTraining
from fedsketch.queries.updates import StrictUpdates, Updates
from fedsketch.settings import OWN_FILES, Settings

_WIDTH = 288  # examples in a strict pass, if nothing is known of the batch: 256 and two deviations


def _seldom_exceeded(mean: float) -> int:
    """A size that a Poisson sample of this mean seldom exceeds."""
    return math.ceil(mean + 2 * math.sqrt(mean))


def local_training(
    settings: Settings, replica: Replica, task: Task, microbatch: int | None, at_once: int
) -> LocalTraining:
    steps, size = settings.local_steps or 1, settings.local_batch_size
    return LocalTraining(replica.model, task.loss, steps, size, microbatch, at_once, proximal=settings.proximal or 0.0)


def public_clipper(settings: Settings, replica: Replica, task: Task) -> Clipper:
    """The run's clipper, for the server to try on public examples."""
    bound, folding = replica.setup.plan.sketch_bound, replica.method.folding
    return Clipper(replica.model, task.loss, bound, microbatch=settings.microbatch)._with_folding(folding)


def _first_batch(data: ClientData, client: int) -> Batch:
    with data.in_private("reading a client's data"):
        return data.of(client).batch


def build_worker(settings: Settings, replica: Replica, task: Task, held: Sequence[int], operator: Operator) -> Worker:
    """What cannot be read is refused here, before any round. So is an unfit model, where that tells no one else."""
    setup, plan, model = replica.setup, replica.setup.plan, replica.model
    strict = rules.needs_strict_clipping(plan, operator.ledger is not None)
    vets = strict and operator.runs_the_server
    microbatch = operator.microbatch if strict and not vets else settings.microbatch  # no server shapes a strict pass
    data, loss = ClientData(task, plan, replica.device, strict), task.loss
    if features := task.recipe.features:
        data = FeatureData(
            task, plan, replica.device, strict, partial(features.of, model), lambda: len(replica.results)
        )
        loss = features.loss
    query: Query
    if settings.unit == "client":
        assert settings.local_lr is not None
        at_once = min(len(held), _seldom_exceeded(setup.members * len(held) / plan.clients))
        training = local_training(settings, replica, task, microbatch, at_once)
        query = (StrictUpdates if strict else Updates)(model, loss, data, training, settings.local_lr, setup.seed)
    elif strict:
        width = whole_tiles(_seldom_exceeded(setup.units / plan.clients)) if vets and setup.units else _WIDTH
        query = StrictGradients(model, loss, data, microbatch or width)
    elif plan.clip_norm is None:
        query = UnclippedGradients(model, loss, data, microbatch, lambda *x: replica.method.sketch(*x))
    else:
        query = SharedGradients(model, loss, data, microbatch)
    on_demand = plan.cohorts.partial and settings.task not in OWN_FILES  # such a population is not read whole
    forms = data.forms(held[:vets] if on_demand else held)
    if replica.may_move_state and held:
        replica.move_state_on(task.test_data or _first_batch(data, held[0]))
    for form in forms if vets else ():
        refuse_state_of_examples(model, loss, form)
        usual = settings.local_batch_size or 3
        refuse_broken_model(model, loss, form, min(usual, microbatch or usual))
        if isinstance(query, Gradients) and isinstance(clipper := query.clipper(replica.method.folding), StrictClipper):
            clipper.shape_for(form, may_refuse=True)
    return SteppingWorker(replica, query, settings.proximal or 0.0) if plan.local_steps > 1 else Worker(replica, query)
