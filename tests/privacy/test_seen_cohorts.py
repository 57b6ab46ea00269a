"""Epsilon against an observer who learns which rounds a client was sampled for."""

import math

import mpmath
import pytest

from fedsketch.privacy import accounting
from fedsketch.privacy.plan import Plan


def true_delta(epsilon, multiplier, rate, rounds):
    with mpmath.workdps(50):
        epsilon, rate, total = mpmath.mpf(epsilon), mpmath.mpf(rate), 0
        for turns in range(1, rounds + 1):
            shift = mpmath.sqrt(turns) / multiplier
            tails = [mpmath.ncdf(sign * shift / 2 - epsilon / shift) for sign in (1, -1)]
            chance = mpmath.binomial(rounds, turns) * rate**turns * (1 - rate) ** (rounds - turns)
            total += chance * (tails[0] - mpmath.exp(epsilon) * tails[1])
        return total


@pytest.mark.parametrize(
    ("multiplier", "rate", "rounds", "delta"),
    [
        (1.3, 0.05, 200, 1e-5),
        (0.2, 0.5, 1, 1e-10),
        (1000, 0.1, 30, 1e-10),
        (20, 0.5, 900, 1e-8),  # both tails of the turns are left out of the sum
        (3, 0.999, 100, 1e-3),
        (1, 1e-6, 50, 1e-6),
    ],
)
def test_the_figure_is_an_upper_bound_and_a_tight_one(multiplier, rate, rounds, delta):
    epsilon = accounting.epsilon_if_turns_are_seen(multiplier, rate, rounds, delta)
    assert (
        true_delta(epsilon, multiplier, rate, rounds) <= delta < true_delta(0.999 * epsilon, multiplier, rate, rounds)
    )


def test_the_figure_at_its_ends():
    assert accounting.epsilon_if_turns_are_seen(1, 1e-8, 10, 1e-5) == 0  # any turn at all is rarer than delta
    assert accounting.epsilon_if_turns_are_seen(0.1, 0.5, 1000, 1e-5) == math.inf
    unsampled = accounting.epsilon(1000, 1.0, 5 * 10**4, 1e-5)
    assert accounting.epsilon_if_turns_are_seen(1000, 0.5, 10**5, 1e-5) == pytest.approx(unsampled, rel=0.01)


def test_a_plan_with_secret_cohorts_reports_it():
    plan = Plan(0.05, 200, 1.0, "server", accounting.calibrate(3, 0.05, 200, 1e-5), 1e-5, unit="client", clients=1000)
    assert plan.epsilon_if_cohorts_are_seen() == pytest.approx(16.3, abs=0.05)
