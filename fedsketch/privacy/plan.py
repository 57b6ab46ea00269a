"""The plan: one frozen object gives the sampler, the bound, the noise and the epsilon that they earn.

Claim: if each example moves the sum of the tables by at most `clip_norm`, the noisy sums of all the
steps are (epsilon, delta)-DP for adding or removing one example. In each step an example lives on one
client and joins independently at `sample_rate`, so a step is the Poisson-sampled Gaussian mechanism,
and all that follows it is post-processing. A round is one step, or `local_steps` of them with worker
noise on each. tests/test_privacy.py measures each premise.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.privacy import accounting
from fedsketch.privacy.randomness import Source
from fedsketch.privacy.traits import Noise


@dataclass(frozen=True)
class Plan:
    sample_rate: float
    rounds: int
    clip_norm: float | None  # None: nothing is clipped
    noise: Noise | None  # who adds it; None: no privacy
    noise_multiplier: float
    delta: float
    repeatable_seed: int | None = None  # voids the guarantee
    local_steps: int = 1

    def __post_init__(self) -> None:
        if not 0 < self.sample_rate <= 1 or self.rounds < 1:
            raise FedsketchError(f"cannot run {self.rounds} rounds at a sample rate of {self.sample_rate}")
        if self.local_steps < 1:
            raise FedsketchError(f"a round needs at least one step, not {self.local_steps}")
        if self.noise is None:
            return
        if self.local_steps > 1 and self.noise != "worker":
            raise FedsketchError("each local step needs its own noise: use --noise worker")
        if self.clip_norm is None or not 0 < self.clip_norm < math.inf:
            raise FedsketchError("noise protects nothing without a finite clip norm")
        if not accounting.LEAST_MULTIPLIER <= self.noise_multiplier <= accounting.MOST_MULTIPLIER:
            raise FedsketchError(
                f"the noise multiplier must lie between {accounting.LEAST_MULTIPLIER:g} and "
                f"{accounting.MOST_MULTIPLIER:g}, not {self.noise_multiplier:g}; for no noise use --no-privacy"
            )
        if not accounting.LEAST_DELTA <= self.delta < 1:
            raise FedsketchError(f"delta must be at least {accounting.LEAST_DELTA:g} and below 1, not {self.delta:g}")

    @property
    def steps(self) -> int:
        return self.rounds * self.local_steps

    @property
    def uploads_await_noise(self) -> bool:
        """If so a client must send its table as it is: even rounding it would raise the sensitivity."""
        return self.noise == "server"

    def _source(self, *purpose: object) -> Source:
        return Source(None if self.repeatable_seed is None else repr((self.repeatable_seed, *purpose)))

    def _noised(self, table: Tensor, source: Source) -> Tensor:
        assert self.clip_norm is not None
        noise = source.normal(table.numel()).mul_(self.noise_multiplier * self.clip_norm)
        # Adding in float64 and rounding once hides the low bits that attacks on floating-point noise read.
        return noise.to(table.device).view_as(table).add_(table).to(table.dtype)

    def sample(self, examples: int, client: int, step: int) -> Tensor:
        return self._source("sample", client, step).poisson_sample(examples, self.sample_rate)

    def leave_client(self, table: Tensor, client: int, step: int) -> Tensor:
        """A client's clipped sum as it may be uploaded. Steps are counted over the whole run."""
        return self._noised(table, self._source("worker", client, step)) if self.noise == "worker" else table

    def leave_server(self, total: Tensor, round: int) -> Tensor:
        """The sum of the uploads as it may be used."""
        return self._noised(total, self._source("server", round)) if self.noise == "server" else total

    def epsilon(self, rounds: int | None = None) -> float | None:
        """Against whoever sees the model or the broadcasts, after `rounds` rounds. None without noise.

        Under worker noise only the example's own client's noise counts, so any others may collude.
        """
        if self.noise is None:
            return None
        rounds = self.rounds if rounds is None else rounds
        return accounting.epsilon(self.noise_multiplier, self.sample_rate, rounds * self.local_steps, self.delta)

    def epsilon_against_server(self) -> float | None:
        """None where the server is trusted."""
        return self.epsilon() if self.noise == "worker" else None
