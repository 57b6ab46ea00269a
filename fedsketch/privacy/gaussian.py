"""The exact privacy of the unsampled Gaussian mechanism (Balle and Wang 2018, Theorem 8).

`mu` is the sensitivity over the noise's deviation. Releases compose to one whose mu is the root of the sum of their
squares, so k releases at noise multiplier s have mu = sqrt(k) / s.
"""

import functools
from typing import Any

import numpy as np
import scipy  # its parts load at their first use

_ROUNDING = 1e-11  # of the larger of delta's two terms, which nearly cancel; they err by up to 1e-13


def gaussian_delta(mu: Any, epsilon: float) -> Any:
    """Delta at `epsilon`, rounded up, for a positive `mu` or an array of them."""
    ndtr, log_ndtr = scipy.special.ndtr, scipy.special.log_ndtr
    return (1 + _ROUNDING) * ndtr(mu / 2 - epsilon / mu) - np.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu))


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Epsilon at `delta`, for telling apart two Gaussians that are `mu` deviations apart."""
    if mu <= 0 or gaussian_delta(mu, 0) <= delta:
        return 0.0
    return float(scipy.optimize.brentq(lambda epsilon: gaussian_delta(mu, epsilon) - delta, 0, mu * (mu + 10)))


@functools.lru_cache(maxsize=256)
def largest_mu(epsilon: float, delta: float) -> float:
    """The largest mu that is (epsilon, delta)-DP, rounded down."""
    low, high = delta, epsilon + 20  # delta is below mu / 2 at any epsilon, and rounds to 1 at the upper end
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if gaussian_delta(middle, epsilon) <= delta else (low, middle)
    return low
