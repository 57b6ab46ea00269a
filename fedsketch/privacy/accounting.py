"""Epsilon for rounds of the Poisson-sampled Gaussian mechanism, under adding or removing one unit."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import scipy

from fedsketch.errors import FedsketchError
from fedsketch.privacy import pld
from fedsketch.privacy.gaussian import gaussian_delta, gaussian_epsilon

LEAST_MULTIPLIER, MOST_MULTIPLIER = 0.1, 1000.0
LEAST_DELTA = 1e-10
MOST_EPSILON = 500.0  # the accountant overflows not far above this, and such an epsilon protects nobody
_MOST_MU = 25.0  # its epsilon is near that limit
# Rounding in the accountant's FFT errs in delta by about 2^-55 a round. Sixteen times that is set aside.
_ROUNDING = 2.0**-51
_SLACK = 1e-7  # of delta and of epsilon, for the rounding of a closed form and of its root
_PRECISION, _MOST_SECANTS = 1e-4, 10  # of a calibrated multiplier; the trials after which its search only halves


def rounded_up(epsilon: float) -> str:
    """Three decimals, never below the bound itself."""
    if epsilon == math.inf:
        return f"above {MOST_EPSILON:g}"
    return f"{math.ceil(epsilon * 1000) / 1000:.15g}"


def _interval(multiplier: float, rate: float, rounds: int) -> float:
    """A grid fine enough for one round's privacy loss, and coarse enough that all rounds fit in memory.

    The estimate is pessimistic on any grid, so this choice can only cost tightness.
    """
    spread = min(rate * math.sqrt(math.expm1(multiplier**-2)), 1 / multiplier)
    one_round = 10 / multiplier + 0.5 / multiplier**2
    if multiplier > 1:
        one_round = math.log1p(rate * math.expm1(one_round))
    return max(min(spread / 25, 0.01), one_round / 2e5, rounds * min(spread**2, rate / multiplier**2) / 1e5)


def _usable(delta: float, rounds: int) -> float:
    """Delta, less what is set aside for rounding."""
    margin = rounds * _ROUNDING
    if margin > delta / 4:
        raise FedsketchError(f"{rounds} rounds cannot be accounted at delta {delta:g}: use {4.2 * margin:.2g} or more")
    return delta - margin


@functools.lru_cache(maxsize=256)
def epsilon(multiplier: float, rate: float, rounds: int, delta: float) -> float:
    """An upper bound on epsilon, from the privacy loss distribution; infinite beyond MOST_EPSILON."""
    if rounds == 0:
        return 0.0
    delta = _usable(delta, rounds)
    try:
        interval = _interval(multiplier, rate, rounds)
    except OverflowError:
        return math.inf
    bound = pld.epsilon((multiplier, rate, rounds), None, interval, delta)
    return bound if bound <= MOST_EPSILON else math.inf


@functools.lru_cache(maxsize=16)
def epsilon_if_turns_are_seen(multiplier: float, rate: float, rounds: int, delta: float) -> float:
    """The same, against an observer who also learns which rounds the unit was sampled for.

    The draw does not depend on the data, so it has one law under both neighbours. Given a draw of k rounds, the run is
    one Gaussian mechanism with multiplier / sqrt(k). So its delta is the mean of theirs over a binomial k.
    """
    mean = rate * rounds
    reach = 12 * math.sqrt(mean * (1 - rate)) + 50
    least, most = max(1, math.floor(mean - reach)), min(rounds, math.ceil(mean + reach))
    turns = np.arange(least, most + 1)
    binom = scipy.stats.binom
    chances, shifts = binom.pmf(turns, rounds, rate), np.sqrt(turns) / multiplier
    # Numbers of turns outside that range count as a total loss, but for none at all, which shows nothing.
    outside = binom.sf(most, rounds, rate) + (binom.cdf(least - 1, rounds, rate) if least > 1 else 0)
    allowed = _usable(delta, rounds) * (1 - _SLACK) - outside

    def excess(bound: float) -> float:
        return float(chances @ gaussian_delta(shifts, bound)) - allowed

    if excess(0) <= 0:
        return 0.0
    if excess(MOST_EPSILON) > 0:
        return math.inf
    return float(scipy.optimize.brentq(excess, 0, MOST_EPSILON, xtol=_SLACK / 10)) + _SLACK


@functools.lru_cache(maxsize=256)
def epsilon_with_gaussians(mu: float, multiplier: float, rate: float, rounds: int, delta: float) -> float:
    """The same as `epsilon`, together with unsampled releases that compose to `mu` (privacy/gaussian.py)."""
    if not mu:
        return epsilon(multiplier, rate, rounds, delta)
    if (worst := math.hypot(mu, math.sqrt(rounds) / multiplier) if rate == 1 or not rounds else mu) > _MOST_MU:
        return math.inf
    if rate == 1 or not rounds:
        bound = gaussian_epsilon(worst, delta) + _SLACK
    else:
        interval = max(_interval(multiplier, rate, rounds), _interval(1 / mu, 1, 1) / 25)
        bound = pld.epsilon((multiplier, rate, rounds), 1 / mu, interval, _usable(delta, rounds + 1))
    return bound if bound <= MOST_EPSILON else math.inf


def calibrate(target: float, rate: float, rounds: int, delta: float) -> float:
    """The least noise multiplier for rounds of the sampled mechanism alone."""
    return least_multiplier(target, lambda multiplier: epsilon(multiplier, rate, rounds, delta), rounds)


def least_multiplier(target: float, epsilon_at: Callable[[float], float], rounds: int) -> float:
    """The least noise multiplier, to 0.05%, whose epsilon is at most `target`. It is one that has been tried.

    Epsilon is nearly a power of the multiplier, so secants through their logarithms need only a few trials.
    """
    low, high = 0.0, math.inf  # the largest that is known to fail, and the least that is known to do
    multiplier, before = 2.0, None
    for trial in itertools.count():
        bound = min(epsilon_at(multiplier), MOST_EPSILON)
        low, high = (low, multiplier) if bound <= target else (multiplier, high)
        if low == MOST_MULTIPLIER:
            raise FedsketchError(
                f"epsilon {target:g} is out of reach in {rounds} rounds: even a noise multiplier of "
                f"{low:g} gives {bound:.2g}. Raise epsilon, or use fewer rounds"
            )
        if high == LEAST_MULTIPLIER or target >= MOST_EPSILON:
            raise FedsketchError(f"epsilon {target:g} is too large to protect anyone: lower it, or use --no-privacy")
        if high <= low * (1 + _PRECISION):
            break
        point = math.log(multiplier), math.log(max(bound / target, 1e-9))
        slope = (point[1] - before[1]) / (point[0] - before[0]) if before else -1.25
        step = min(max(abs(point[1] / slope) if slope < 0 else 1, 0.9 * _PRECISION), math.log(2))
        before, multiplier = point, multiplier * math.exp(-step if bound <= target else step)
        if low and high < math.inf and (trial > _MOST_SECANTS or not low < multiplier < high):
            multiplier = math.sqrt(low * high)
        elif trial > _MOST_SECANTS:
            multiplier = 2 * low or high / 2
        multiplier = min(max(multiplier, LEAST_MULTIPLIER), MOST_MULTIPLIER)
    return high
