"""Shares a run's budget out among its stages and its training."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fedsketch.privacy import accounting
from fedsketch.privacy.gaussian import largest_mu
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.stages import HELD_OUT

_MARGIN = 1 - 1e-5  # of mu, so that rounding never takes a stage past the epsilon that it was sized for


def _with_stages(plan: Plan, shares: Sequence[float], mu: float, most: float = math.inf) -> Plan:
    """Each stage gets its share of mu squared, for a unit that appears at as many sites as it may."""
    reach = plan.mechanism.reach(plan.sites_per_unit) / (mu * _MARGIN)
    multipliers = (min(max(reach / math.sqrt(share), accounting.LEAST_MULTIPLIER), most) for share in shares)
    sized = (replace(stage, noise_multiplier=x) for stage, x in zip(plan.stages, multipliers, strict=True))
    return replace(plan, stages=tuple(sized))


def calibrated(plan: Plan, shares: Sequence[float], epsilon: float | None) -> Plan:
    """`shares` has one for each stage, and is 1 for held-out units. Training has what the other stages leave.

    Without an `epsilon`, the plan's noise multiplier is the training's, and the stages get their shares on top. If
    there is no training either, they together cost as much as one release with that multiplier.
    """
    if plan.noise is None:
        return plan
    if epsilon is None and not shares:
        return plan
    if epsilon is None and not plan.rounds:
        return _with_stages(plan, shares, plan.mechanism.reach(plan.sites_per_unit) / plan.noise_multiplier)
    if epsilon is None:
        rest = 1 - sum(x for stage, x in zip(plan.stages, shares, strict=True) if stage.when != HELD_OUT)
        alone = min(replace(plan, stages=()).epsilon() or 0, accounting.MOST_EPSILON)
        mu = largest_mu(alone, plan.delta) / math.sqrt(rest)
        return _with_stages(plan, shares, mu, accounting.MOST_MULTIPLIER)
    plan = _with_stages(plan, shares, largest_mu(epsilon, plan.delta)) if shares else plan
    if not plan.rounds:
        return plan

    def epsilon_at(multiplier: float) -> float:
        return replace(plan, noise_multiplier=multiplier).epsilon_of_training(1.0, plan.rounds)

    return replace(plan, noise_multiplier=accounting.least_multiplier(epsilon, epsilon_at, plan.event(plan.rounds)[1]))
