"""The noise and the bytes of a run's stages, from messages of the real form. It reads no client's data.

A stage's size may follow from the results of those before it. So the stages are played twice on made-up sums: one in
which every cell is in use, with uploads of the most cells that a statistic allows, and one in which none is.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fedsketch.config.preparation import Job
from fedsketch.federation.replica import Replica
from fedsketch.federation.wire import size_of
from fedsketch.reports import summary

_FULL = 1e6  # in each cell, beside noise of deviation 1


def _sizes(job: Job, each_cell: float) -> Iterator[tuple[int, int]]:
    """The bytes up and down of each stage, for one client."""
    setup = job.server.setup
    replica = Replica(setup, job.task, job.server.replica.device)
    for index, statistic in enumerate(replica.statistics):
        spec = replica.spec_of_stage(index)
        cells = statistic.most_cells(replica.model) if each_cell else spec.cells
        up, down = setup.plan.for_stage(index).mechanism.message_forms(replace(spec, cells=cells), setup.members)
        result = statistic.finish(replica.model, spec.like.new_full((spec.cells,), each_cell), 1.0)
        replica.apply(replica.result(index, result))
        yield sum(map(size_of, up)), sum(map(size_of, [replica.ask(index).tensors, *down, result]))


def stages_of(job: Job) -> list[dict[str, Any]]:
    """As summary.json lists them, with who adds how much of the noise."""
    plan, members = job.server.setup.plan, job.server.setup.members
    stages = summary.stages_of(plan)
    if not stages:
        return stages
    for index, (most, least) in enumerate(zip(_sizes(job, _FULL), _sizes(job, 0.0), strict=True)):
        mechanism = plan.for_stage(index).mechanism
        stages[index] |= {
            "client_noise_multiplier": mechanism.own_multiplier(members),
            "total_noise_multiplier": mechanism.total_multiplier(members, members),
            "upload_bytes": max(most[0], least[0]),
            "download_bytes": max(most[1], least[1]),
            "upload_is_exact": most[0] == least[0],
            "download_is_exact": most[1] == least[1],
        }
    return stages
