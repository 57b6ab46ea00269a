"""The variance that unsketching adds to a round's sum, over that of the noise. It reads no client's data.

Of n units whose tables have energy e each and energy c in common, the sum has energy n e + n (n - 1) c.
"""

import torch
from torch import Tensor

from fedsketch.clipping.batches import Batch, mapped, size_of, take
from fedsketch.config.preparation import Job
from fedsketch.config.workers import local_training, public_clipper
from fedsketch.federation.controllers import energies, error_factors
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.tasks.registry import BUILT_IN

_EXAMPLES, _ALONE = 1024, 32  # of the test set: how many are summed, and how many tables are measured one by one


def _of_examples(job: Job, data: Batch, order: Tensor) -> tuple[list[Tensor], Tensor, int]:
    replica = job.server.replica
    clipper, seed, order = (
        public_clipper(job.settings, replica, job.task),
        replica.method.hash_seed(0),
        order[:_EXAMPLES],
    )

    def table(index: Tensor) -> Tensor:
        return clipper(mapped(take(data, index), lambda x: x.to(replica.device)), seed).table

    return [table(one) for one in order[:_ALONE].split(1)], table(order), len(order)


def _of_clients(job: Job, data: Batch, order: Tensor) -> tuple[list[Tensor], Tensor, int]:
    """The test set is dealt out to clients of the mean size, or to two if it is too small for that.

    The size of users' own data is not public unless they declare it, so the test set's then stands in for it.
    """
    settings, task, replica, method = job.settings, job.task, job.server.replica, job.server.replica.method
    assert settings.local_lr is not None
    examples = settings.examples or (task.train_size if settings.task in BUILT_IN else len(order))
    each = max(1, min(examples // task.clients, len(order) // 2))
    shares = order[: each * min(_ALONE, len(order) // each)].split(each)
    clients = ((seed, mapped(take(data, share), lambda x: x.to(replica.device))) for seed, share in enumerate(shares))
    training = local_training(settings, replica, task, settings.microbatch, 8)
    blocks = training.tables(clients, settings.local_lr, FactoredSketch(method.layout, method.hash_seed(0)))
    tables = torch.cat(list(blocks)).nan_to_num_(0, 0, 0).renorm_(2, 0, replica.setup.plan.sketch_bound)
    return list(tables), tables.sum(0), len(tables)


def sketch_error(job: Job) -> dict[str, float | None] | None:
    """None without noise, or where the noise is added to the gradient and not to a sketch, or the sketch is aimed."""
    replica, task = job.server.replica, job.task
    setup, plan, layout = replica.setup, replica.setup.plan, replica.method.layout
    if plan.noise is None or plan.clip_norm is None or not replica.method.folds or not setup.units or setup.aimer:
        return None
    units = setup.units * plan.local_steps
    noise = (plan.mechanism.total_multiplier(setup.members, setup.members) * plan.clip_norm) ** 2 * layout.parameters
    factors, first = error_factors(layout) / noise, None
    each = energies(torch.ones(layout.cells), layout)  # without a test set, every cell is taken to hold the same
    if task.test_data is not None and size_of(task.test_data) > 1:
        order = torch.randperm(size_of(task.test_data), generator=torch.Generator().manual_seed(0))
        measure = _of_examples if plan.protected.within_client else _of_clients
        tables, total, count = measure(job, task.test_data, order)
        own = torch.stack([energies(table, layout) for table in tables]).mean(0)
        common = ((energies(total, layout) - count * own) / (count * (count - 1))).clamp(min=0)
        first = float(factors @ (units * own + units * (units - 1) * common))
        each = own if own.sum() > 0 else each
    one = float(factors @ each / each.sum()) * plan.sketch_bound**2
    return {"first_model": first, "none_agree": units * one, "all_agree": units**2 * one}
