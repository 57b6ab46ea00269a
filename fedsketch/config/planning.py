"""From settings to the privacy plan, and both as the JSON that journals store and nodes are sent."""

import json
from dataclasses import replace

from fedsketch.errors import FedsketchError
from fedsketch.privacy import accounting, rules
from fedsketch.privacy.plan import Plan
from fedsketch.settings import Settings, parse, with_first_defaults

_COUNT_ERROR = 0.05  # the deviation that the noisy share of unclipped units should have
_COUNT_SHARES = (0.01, 0.3)  # the most takes 5% off the sketch's bound


def expected_units(settings: Settings) -> int:
    """The number of units that a step is expected to hold."""
    expected = settings.clients_per_round if settings.unit == "client" else settings.batch_size
    assert expected is not None
    return expected


def expected_members(settings: Settings) -> int:
    """The number of clients that a round is expected to hold."""
    return expected_units(settings) if settings.unit == "client" else settings.clients or 1


def cycle_of(settings: Settings) -> int | None:
    """The rounds in which cyclic cohorts give every client a turn."""
    return max(1, round((settings.clients or 1) / expected_units(settings))) if settings.cohorts == "cyclic" else None


def _plan_with(settings: Settings, rate: float, multiplier: float, count_share: float) -> Plan:
    assert settings.rounds and settings.clients and settings.quorum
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
    )


def make_plan(settings: Settings, train_size: int) -> Plan:
    """The plan for settings that have their defaults, with the noise calibrated if they name an epsilon."""
    units, members, by_client = expected_units(settings), expected_members(settings), settings.unit == "client"
    population = settings.clients or 1 if by_client else train_size
    if units > population:
        setting, what = ("clients-per-round", "clients") if by_client else ("batch-size", "training examples")
        raise FedsketchError(f"{setting} {units} is more than the {population} {what}")
    multiplier = float(settings.privacy) if settings.noise_multiplier is None else settings.noise_multiplier
    plan = _plan_with(settings, units / population, multiplier, 0.0)
    for size in (members, plan.cohorts.largest):
        plan.mechanism.require_cohort(size)
    if settings.epsilon is not None:
        plan = replace(
            plan, noise_multiplier=accounting.calibrate(settings.epsilon, *plan.event(plan.rounds), plan.delta)
        )
    if settings.clip_quantile:
        share = plan.mechanism.total_multiplier(members, members) / (2 * _COUNT_ERROR * units * plan.local_steps)
        plan = replace(plan, count_share=min(max(share, _COUNT_SHARES[0]), _COUNT_SHARES[1]))
    rules.require_protection(plan)
    return replace(plan, counts_nodes=plan.mechanism.counts_colluders)


def require_agreement(settings: Settings, plan: Plan) -> None:
    """The method and the reports follow the settings, and the noise follows the plan."""
    implied = _plan_with(settings, plan.sample_rate, plan.noise_multiplier, plan.count_share)
    if replace(plan, counts_nodes=False) != implied:
        raise FedsketchError("the settings and the privacy plan disagree")


def as_json(settings: Settings, plan: Plan) -> str:
    return json.dumps({"settings": settings.as_stored(), "plan": plan.as_stored()})


def from_json(text: str | bytes) -> tuple[Settings, Plan]:
    fields = json.loads(text)
    plan = replace(Plan(**fields["plan"]), nodes=None, exposed_to=None)  # on these, nobody's word is taken
    return parse(with_first_defaults(fields["settings"])), plan
