"""Measures the premises of the stages: a unit moves each one's sum by at most 1, and only on its side of the hold-out.

Real nodes answer every stage and one round of training, with a canary and without. The server announces results and
weights of its own choosing: first those of an honest run, and then hostile ones.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fedsketch.clipping.batches import take
from fedsketch.commands.audit import sites
from fedsketch.commands.audit.neighbours import Probe, clients_for, values_for
from fedsketch.commands.audit.planted import Planted, planted_for
from fedsketch.commands.audit.sites import Move, Record
from fedsketch.commands.dry_run import dry_run
from fedsketch.config.preparation import Job
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.stages import BEFORE, HELD_OUT, is_held_out, row_ids
from fedsketch.problem.statistic import Tensors
from fedsketch.settings import parse

_OTHERS = 600  # rows beside the canary
_CANARY_ROWS = 12  # of a person: more than any stage counts in full
_MULTIPLIER = 1.0  # so little noise that the honest results are those of a real table
_FACTORS = torch.tensor([0.0, -1.0, 1e-20, 1e20, torch.inf, torch.nan])
Table = tuple[Tensor, ...]  # whose last tensor holds the rows' ids


def _order(plan: Plan) -> list[int | None]:
    """The stages in the order of a run. None is the round of training."""
    before = sum(stage.when == BEFORE for stage in plan.stages)
    return [*range(before), *[None] * bool(plan.rounds), *range(before, len(plan.stages))]


class _Bench:
    """Plays planted runs that have a job's unit, noise and stages."""

    def __init__(self, job: Job, planted: Planted) -> None:
        self._planted, self._plan = planted, job.server.setup.plan
        self._values = values_for(job.settings) | {"holdout": self._plan.held_out, "noise_multiplier": _MULTIPLIER}
        self._values |= {"rounds": min(self._plan.rounds, 1), "clip_quantile": None}
        self._values |= {"batch_size": sites.DECLARED} if job.server.setup.units else {}

    def play(
        self, rows: Table, weights: Tensor, results: dict[int, Tensors], ledgers: bool
    ) -> tuple[Record, dict[int, Tensors]]:
        """The first client holds the rows. The server announces the `results`, and finds any others honestly."""
        clients = clients_for(self._values)
        data = [rows, *[take(rows, slice(0))] * (clients - 1)]
        task = sites.task_on(data, self._plan.protected.has_ids, **self._planted.fields)
        server = dry_run(parse(self._values), task).server
        statistics = server.replica.statistics = list(map(copy.copy, server.replica.statistics))
        for stage, result in results.items():
            statistics[stage].finish = partial(lambda chosen, *_: chosen, result)  # type: ignore[method-assign]
        moves = [Move(stage, weights) for stage in _order(self._plan)]
        return sites.play(server, task, moves, 1, ledgers), server.replica.results


def _canary(plan: Plan, planted: Planted, held_out: bool, wild: bool, random: torch.Generator) -> Table:
    """A unit that belongs on that side. A person who is not wild has one row many times, which adds up the most."""
    count = _CANARY_ROWS if plan.protected.has_ids else 1
    while True:
        *rows, _ = planted.rows(count, wild, random)
        rows = rows if wild else [x[[0] * count] for x in rows]
        ids = torch.randint(-(2**62), 0, (1,), generator=random).repeat(count)
        if is_held_out(ids if plan.protected.has_ids else row_ids(tuple(rows)), plan.held_out)[0] == held_out:
            return *rows, ids


def _mixed(others: Table, canary: Table, random: torch.Generator) -> Table:
    order = torch.randperm(len(others[0]) + len(canary[0]), generator=random)
    return tuple(torch.cat(pair)[order] for pair in zip(others, canary, strict=True))


def _spoiled(result: Tensors, random: torch.Generator) -> Tensors:
    """A third of the floating-point values are made zero, negative, tiny, huge, infinite or NaN."""

    def spoil(x: Tensor) -> Tensor:
        factors = _FACTORS[torch.randint(len(_FACTORS), x.shape, generator=random)].to(x)
        return x.where(torch.rand(x.shape, generator=random).to(x.device) > 1 / 3, x * factors)

    return {name: spoil(x) if x.is_floating_point() else x for name, x in result.items()}


def _verdicts(plan: Plan, pairs: Sequence[tuple[Record, Record]]) -> Iterator[Probe]:
    moved = torch.tensor([[(a - b).norm() for a, b in zip(x.sums, y.sums, strict=True)] for x, y in pairs])
    differed, unpaid = any(x.seen != y.seen for x, y in pairs), any(x.unpaid for pair in pairs for x in pair)
    for stage, column in zip(_order(plan), moved.T, strict=True):
        name = "training between the stages" if stage is None else f"stage {plan.stages[stage].name}"
        yield Probe(name, float(column.max()), differed, unpaid)
    if plan.stages[-1].when == HELD_OUT:
        yield Probe("across the hold-out", float(moved[:, :-1].amax(1).minimum(moved[:, -1]).max()), bound=0)


def stage_probes(job: Job, has_ledger: bool) -> Iterator[Probe]:
    """Against hostile results the nodes have ledgers, and so work strictly, whatever the run."""
    plan, random = job.server.setup.plan, torch.Generator().manual_seed(job.settings.seed)
    if not plan.stages:
        return
    planted, pairs = planted_for(job), []
    bench, others, results = _Bench(job, planted), planted.rows(_OTHERS, False, random), dict[int, Tensors]()
    for hostile in (False, True):
        weights = planted.weights(hostile, random)
        results = {stage: _spoiled(result, random) for stage, result in results.items()}
        without, results = bench.play(others, weights, results, has_ledger or hostile)
        for held_out in (False, True)[: 1 + bool(plan.held_out)]:
            for wild in (False, True):
                rows = _mixed(others, _canary(plan, planted, held_out, wild, random), random)
                pairs.append((without, bench.play(rows, weights, results, has_ledger or hostile)[0]))
    yield from _verdicts(plan, pairs)
