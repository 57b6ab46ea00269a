"""Privacy filters: rules that say whether a history of releases is within an (epsilon, delta) limit.

They hold even if each release was chosen after seeing the earlier ones, which privacy loss distributions do not allow.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedsketch.privacy.gaussian import gaussian_epsilon, largest_mu


@dataclass(frozen=True)
class Release:
    """Steps of the Poisson-sampled Gaussian mechanism."""

    multiplier: float
    rate: float
    steps: int

    def cost(self, order: int) -> float:
        """The Renyi divergence of all the steps."""
        return self.steps * _divergence(self.multiplier, self.rate, order)


@functools.lru_cache(maxsize=1024)
def _divergence(multiplier: float, rate: float, order: int) -> float:
    if rate == 1:
        return order / (2 * multiplier**2)
    import dp_accounting  # it takes a second, and a node seldom needs it

    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    return float(dp_accounting.rdp.RdpAccountant([order]).compose(event).rdp[0])


def renyi_conversion(order: int, delta: float) -> float:
    """What turns a Renyi divergence into an epsilon (Canonne, Kamath and Steinke 2020, Proposition 12)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


@dataclass(frozen=True)
class RenyiFilter:
    """Renyi divergences at one order, fixed in advance, add up (Feldman and Zrnic 2021)."""

    epsilon: float
    delta: float
    order: int

    def __str__(self) -> str:
        return f"Renyi at order {self.order}, for any releases"

    def spent(self, releases: Sequence[Release]) -> float:
        """The share of the budget that they take. They are within the limit if it is at most 1."""
        budget = self.epsilon - renyi_conversion(self.order, self.delta)
        return self._cost(releases) / budget if budget > 0 else math.inf

    def epsilon_of(self, releases: Sequence[Release]) -> float:
        """The limit that they would just fit."""
        return self._cost(releases) + renyi_conversion(self.order, self.delta)

    def worth(self, releases: Sequence[Release]) -> float:
        """The squared mu of an unsampled release that would take as much of the budget."""
        return 2 * self._cost(releases) / self.order

    def _cost(self, releases: Sequence[Release]) -> float:
        return math.fsum(release.cost(self.order) for release in releases)


@dataclass(frozen=True)
class GaussianFilter:
    """The squares of the releases' mu add up, which is exact (Smith and Thakurta 2022). None may be sampled."""

    epsilon: float
    delta: float

    def __str__(self) -> str:
        return "Gaussian, for unsampled releases"

    def spent(self, releases: Sequence[Release]) -> float:
        return (self._mu(releases) / largest_mu(self.epsilon, self.delta)) ** 2

    def epsilon_of(self, releases: Sequence[Release]) -> float:
        mu = self._mu(releases)
        return gaussian_epsilon(mu, self.delta) if mu < math.inf else mu

    def worth(self, releases: Sequence[Release]) -> float:
        return self._mu(releases) ** 2

    def _mu(self, releases: Sequence[Release]) -> float:
        if any(release.rate < 1 for release in releases):
            return math.inf
        return math.sqrt(math.fsum(release.steps / release.multiplier**2 for release in releases))


Filter = GaussianFilter | RenyiFilter
