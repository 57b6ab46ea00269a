"""Epsilon for rounds of the Poisson-sampled Gaussian mechanism, under adding or removing one unit."""

import functools
import math

import numpy as np
from dp_accounting.pld import privacy_loss_distribution
from scipy.optimize import brentq

from fedsketch.errors import FedsketchError

LEAST_MULTIPLIER, MOST_MULTIPLIER = 0.1, 1000.0
LEAST_DELTA = 1e-10
MOST_EPSILON = 500.0  # the accountant overflows not far above this, and such an epsilon protects nobody
# Rounding in the accountant's FFT errs in delta by about 2^-55 a round. Sixteen times that is set aside.
_ROUNDING = 2.0**-51


def _interval(multiplier: float, rate: float, rounds: int) -> float:
    """A grid fine enough for one round's privacy loss, and coarse enough that all rounds fit in memory.

    The estimate is pessimistic on any grid, so this choice can only cost tightness.
    """
    spread = min(rate * math.sqrt(math.expm1(multiplier**-2)), 1 / multiplier)
    one_round = 10 / multiplier + 0.5 / multiplier**2
    if multiplier > 1:
        one_round = math.log1p(rate * math.expm1(one_round))
    return max(min(spread / 25, 0.01), one_round / 2e5, rounds * min(spread**2, rate / multiplier**2) / 1e5)


@functools.lru_cache(maxsize=4)
def _one_round(multiplier: float, rate: float, interval: float) -> privacy_loss_distribution.PrivacyLossDistribution:
    return privacy_loss_distribution.from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=interval, pessimistic_estimate=True
    )


@functools.lru_cache(maxsize=256)
def epsilon(multiplier: float, rate: float, rounds: int, delta: float) -> float:
    """An upper bound on epsilon, from the privacy loss distribution; infinite beyond MOST_EPSILON."""
    if rounds == 0:
        return 0.0
    margin = rounds * _ROUNDING
    if margin > delta / 4:
        raise FedsketchError(f"{rounds} rounds cannot be accounted at delta {delta:g}: use {4.2 * margin:.2g} or more")
    try:
        with np.errstate(over="ignore", divide="ignore"):
            composed = _one_round(multiplier, rate, _interval(multiplier, rate, rounds)).self_compose(rounds)
            bound = float(composed.get_epsilon_for_delta(delta - margin))
    except OverflowError:
        return math.inf
    return bound if bound <= MOST_EPSILON else math.inf


def calibrate(target: float, rate: float, rounds: int, delta: float) -> float:
    """The least noise multiplier, to 0.05%, whose epsilon is at most `target`."""

    def excess(multiplier: float) -> float:
        return min(epsilon(multiplier, rate, rounds, delta), MOST_EPSILON) - target

    low = high = 2.0
    while excess(high) > 0:
        if high == MOST_MULTIPLIER:
            raise FedsketchError(
                f"epsilon {target:g} is out of reach in {rounds} rounds: even a noise multiplier of "
                f"{high:g} gives {excess(high) + target:.2g}. Raise epsilon, or use fewer rounds"
            )
        low, high = high, min(2 * high, MOST_MULTIPLIER)
    while excess(low) <= 0:
        if low == LEAST_MULTIPLIER or target >= MOST_EPSILON:
            raise FedsketchError(f"epsilon {target:g} is too large to protect anyone: lower it, or use --no-privacy")
        low, high = max(low / 2, LEAST_MULTIPLIER), low
    multiplier = float(brentq(excess, low, high, rtol=1e-4))
    while excess(multiplier) > 0:
        multiplier *= 1 + 2e-4
    return multiplier
