"""From attacks' scores to lower bounds on epsilon (docs/audit.md).

The attack and its threshold are chosen on the first fifth of the trials, and the errors are counted on the rest.
"""

import math
from collections.abc import Callable

import numpy as np
from dp_accounting.pld import privacy_loss_distribution
from scipy.special import betaincinv, ndtri

from fedsketch.privacy import accounting
from fedsketch.privacy.gaussian import gaussian_epsilon

Scores = tuple[np.ndarray, np.ndarray]  # (trials, attacks) without the canary and with it; higher says it is there
_THRESHOLDS = 400
_EPSILONS = np.linspace(0, 15, 301)  # at which a pair of error rates is held against a privacy profile


def most_rate(errors: np.ndarray, trials: int, risk: float) -> np.ndarray:
    """The one-sided Clopper-Pearson bound: the rate is higher with a chance of at most `risk`."""
    return np.where(errors < trials, betaincinv(errors + 1, np.maximum(trials - errors, 1), 1 - risk), 1.0)


def _rates(out: np.ndarray, within: np.ndarray, thresholds: np.ndarray, risk: float) -> tuple[np.ndarray, np.ndarray]:
    alarms = len(out) - np.searchsorted(np.sort(out), thresholds, "right")
    misses = np.searchsorted(np.sort(within), thresholds, "right")
    return most_rate(alarms, len(out), risk / 2), most_rate(misses, len(within), risk / 2)


def _best(
    scores: Scores, risk: float, merit: Callable[[np.ndarray, np.ndarray], np.ndarray], halfway: bool = False
) -> tuple[float, float, int]:
    """Upper bounds on an attack's rates of false alarms and of misses, and which attack that is."""
    out, within = scores
    held, options = len(out) // 5, []
    for attack in range(out.shape[1]):
        pooled = np.sort(np.concatenate([out[:held, attack], within[:held, attack]]))
        gaps = np.unique(np.linspace(0, len(pooled) - 2, _THRESHOLDS + 1).round().astype(int))
        thresholds = (pooled[gaps] + pooled[gaps + 1]) / 2
        if halfway:  # the best between two Gaussians, which a search would only miss by chance
            thresholds = np.array([(out[:held, attack].mean() + within[:held, attack].mean()) / 2])
        merits = merit(*_rates(out[:held, attack], within[:held, attack], thresholds, risk))
        options.append((merits.max(), attack, thresholds[merits.argmax()]))
    _, attack, threshold = max(options)
    alarms, misses = _rates(out[held:, attack], within[held:, attack], threshold, risk)
    return float(alarms), float(misses), attack


def assumption_free(scores: Scores, delta: float, risk: float) -> tuple[float, int]:
    """Every test of an (epsilon, delta)-DP mechanism has alarms * e^epsilon + misses >= 1 - delta, and the reverse."""

    def ratio(alarms: np.ndarray, misses: np.ndarray) -> np.ndarray:
        return np.maximum((1 - delta - misses) / alarms, (1 - delta - alarms) / misses)

    alarms, misses, attack = _best(scores, risk, ratio)
    return math.log(max(1.0, float(ratio(np.array(alarms), np.array(misses))))), attack


def _most_multiplier(alarms: float, misses: float, rate: float, steps: int) -> float | None:
    """With this much noise or more, no attack on the sampled Gaussian mechanism errs so seldom."""
    shown = 1 - np.minimum(misses + np.exp(_EPSILONS) * alarms, alarms + np.exp(_EPSILONS) * misses)

    def ruled_out(multiplier: float) -> bool:
        step = privacy_loss_distribution.from_gaussian_mechanism(
            multiplier, sampling_prob=rate, value_discretization_interval=0.005 / min(multiplier, 1) ** 2
        )
        return bool((shown > step.self_compose(steps).get_delta_for_epsilon(_EPSILONS)).any())

    low, high = accounting.LEAST_MULTIPLIER, accounting.MOST_MULTIPLIER
    if not ruled_out(high):
        return None
    while high > 1.005 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if ruled_out(middle) else (middle, high)
    return high


def if_gaussian(scores: Scores, delta: float, risk: float, rate: float, steps: int) -> tuple[float, int]:
    """Assumes `steps` of the Gaussian mechanism, Poisson-sampled at `rate`, with unknown noise (Nasr et al. 2023)."""
    alarms, misses, attack = _best(scores, risk, lambda alarms, misses: -ndtri(alarms) - ndtri(misses), rate == 1)
    if rate == 1:
        return gaussian_epsilon(float(-ndtri(alarms) - ndtri(misses)), delta), attack
    multiplier = _most_multiplier(alarms, misses, rate, steps)
    epsilon = 0.0 if multiplier is None else accounting.epsilon(multiplier, rate, steps, delta)
    return min(epsilon, accounting.MOST_EPSILON), attack
