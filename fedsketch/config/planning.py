"""From settings to the privacy plan, and both as the JSON that journals store and nodes are sent."""

import json
import math
from dataclasses import replace

from fedsketch.config.stages import stages_of
from fedsketch.errors import FedsketchError
from fedsketch.privacy import rules
from fedsketch.privacy.calibration import calibrated
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.stages import Stage
from fedsketch.problem.task import Task
from fedsketch.settings import Settings, parse, with_first_defaults

_COUNT_ERROR = 0.05  # the deviation that the noisy share of unclipped units should have
_COUNT_SHARES = (0.01, 0.3)  # the most takes 5% off the sketch's bound


def expected_units(settings: Settings) -> int | None:
    """The number of units that a step is expected to hold, if none were held out. None if it takes all, uncounted."""
    return settings.clients_per_round if settings.unit == "client" else settings.batch_size


def expected_members(settings: Settings) -> int:
    """The number of clients that a round is expected to hold."""
    return settings.clients_per_round or settings.clients or 1


def cycle_of(settings: Settings) -> int | None:
    """The rounds in which cyclic cohorts give every client a turn."""
    return max(1, round((settings.clients or 1) / expected_members(settings))) if settings.cohorts == "cyclic" else None


def _plan_with(
    settings: Settings, rate: float, multiplier: float, count_share: float, stages: tuple[Stage, ...]
) -> Plan:
    assert settings.rounds is not None and settings.clients and settings.quorum
    if settings.privacy and settings.noise is None:
        raise FedsketchError("the settings do not say who adds the noise")
    return Plan(
        sample_rate=rate,
        rounds=settings.rounds,
        clip_norm=settings.clip_norm,
        noise=settings.noise if settings.privacy else None,
        noise_multiplier=multiplier,
        delta=settings.delta,
        repeatable_seed=settings.seed if settings.repeatable_noise else None,
        local_steps=1 if settings.unit == "client" else settings.local_steps or 1,
        unit=settings.unit,
        clients=settings.clients,
        cohort_seed=settings.seed,
        quorum=settings.quorum,
        colluders=settings.colluders or 1,
        count_share=count_share if settings.clip_quantile else 0.0,
        cycle=cycle_of(settings),
        bands=settings.bands or 1,
        stages=stages,
        signed=settings.secure_sum == "signed",
        held_out=settings.holdout or 0.0,
        sites_per_unit=settings.sites_per_person or 1,
    )


def make_plan(settings: Settings, task: Task) -> Plan:
    """The plan for settings that have their defaults, with the noise calibrated if they name an epsilon."""
    units, members, by_client = expected_units(settings), expected_members(settings), settings.unit == "client"
    population = settings.clients or 1 if by_client else task.train_size
    if units and units > population:
        setting, what = ("clients-per-round", "clients") if by_client else ("batch-size", "training examples")
        raise FedsketchError(f"{setting} {units} is more than the {population} {what}")
    multiplier = float(settings.privacy) if settings.noise_multiplier is None else settings.noise_multiplier
    stages, shares = stages_of(settings, task)
    plan = _plan_with(settings, units / population if units else 1.0, multiplier, 0.0, stages)
    for size in (members, plan.cohorts.largest):
        plan.mechanism.require_cohort(size)
    plan = calibrated(plan, shares, settings.epsilon)
    if settings.clip_quantile:
        noise = plan.mechanism.total_multiplier(members, members)
        share = noise / (2 * _COUNT_ERROR * units * plan.local_steps) if units else math.inf
        plan = replace(plan, count_share=min(max(share, _COUNT_SHARES[0]), _COUNT_SHARES[1]))
    rules.require_protection(plan)
    return replace(plan, counts_nodes=plan.mechanism.counts_colluders)


def require_agreement(settings: Settings, plan: Plan) -> None:
    """The method and the reports follow the settings, and the noise follows the plan."""
    implied = _plan_with(settings, plan.sample_rate, plan.noise_multiplier, plan.count_share, plan.stages)
    if replace(plan, counts_nodes=False) != implied:
        raise FedsketchError("the settings and the privacy plan disagree")


def as_json(settings: Settings, plan: Plan) -> str:
    return json.dumps({"settings": settings.as_stored(), "plan": plan.as_stored()})


def from_json(text: str | bytes) -> tuple[Settings, Plan]:
    fields = json.loads(text)
    return parse(with_first_defaults(fields["settings"])), Plan.from_stored(fields["plan"])
