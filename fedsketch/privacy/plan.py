"""The plan: one frozen object gives the sampler, the bound, the noise and the epsilon that they earn.

Claim: if each unit moves the sum of the tables by at most `clip_norm`, the noisy sums of all the steps are
(epsilon, delta)-DP for adding or removing one unit. In each step a unit lives on one client and joins independently
at `sample_rate`, so a step is the Poisson-sampled Gaussian mechanism, and all that follows it is post-processing.
Where the sample is no secret, it is the plain Gaussian mechanism, in the steps that the unit joins. docs/privacy.md
has the proofs, and tests/privacy/test_privacy.py measures each premise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.privacy import accounting, cohorts
from fedsketch.privacy.correlated import MOST_BANDS, CorrelatedNoise
from fedsketch.privacy.randomness import Source, add_noise
from fedsketch.privacy.traits import Noise, Unit

LEAST_CLIP_NORM = 1e-6  # far above the values whose squares are lost in float32
MOST_GAIN = 1e8  # by which the adaptive clip norm may move either way


def quorum_of(members: int, share: float) -> int:
    """How many of a cohort's members make a quorum."""
    return math.ceil(share * members - 1e-9)


@dataclass(frozen=True)
class Plan:
    sample_rate: float  # of examples or of clients, by the unit
    rounds: int
    clip_norm: float | None  # None: nothing is clipped
    noise: Noise | None  # who adds it; None: no privacy
    noise_multiplier: float
    delta: float
    repeatable_seed: int | None = None  # voids the guarantee
    local_steps: int = 1  # releases in a round
    unit: Unit = "example"
    clients: int = 1
    cohort_seed: int = 0  # for cohorts that are public, and for every draw of a run without privacy
    quorum: float = 1.0  # the share of a cohort without which its round is abandoned
    colluders: int = 1  # nodes whose shares of the noise an observer may know; in a simulation, clients
    count_share: float = 0.0  # how much of the bound goes to counting the units that were not clipped
    cycle: int | None = None  # if clients take turns: each joins one round in this many, and none is sampled
    bands: int = 1  # the rounds of a cycle over which server noise is correlated
    counts_nodes: bool = False  # whether real nodes sized their shares for colluding nodes from the first round on
    # Each process finds these two out for itself. They are neither sent nor stored.
    nodes: int | None = None  # the real nodes that the shares are sized for; None in a simulation
    exposed_to: int | None = None  # real nodes that may have drawn shares which were sized for colluding clients

    def __post_init__(self) -> None:
        if not 0 < self.sample_rate <= 1 or self.rounds < 1:
            raise FedsketchError(f"cannot run {self.rounds} rounds at a sample rate of {self.sample_rate}")
        if self.local_steps < 1 or (self.local_steps > 1 and self.unit == "client"):
            raise FedsketchError(f"a round cannot make {self.local_steps} releases for each {self.unit}")
        if not (0 < self.quorum <= 1 and self.colluders >= 1 and 0 <= self.count_share < 1):
            raise FedsketchError("the quorum, the colluders or the count's share of the bound is out of range")
        if self.cycle is not None and not (self.unit == "client" and 1 <= self.cycle <= self.clients):
            raise FedsketchError(f"{self.clients} clients cannot take turns over {self.cycle} rounds")
        if not 1 <= self.bands <= (min(self.cycle or 1, MOST_BANDS) if self.noise == "server" else 1):
            raise FedsketchError(f"bands needs server noise, and is at most {MOST_BANDS} and the rounds of a cycle")
        if self.noise is None:
            return
        if self.local_steps > 1 and self.noise != "worker":
            raise FedsketchError("each local step needs its own noise: use --noise worker")
        if self.clip_norm is None or not LEAST_CLIP_NORM <= self.clip_norm <= 1 / LEAST_CLIP_NORM:
            raise FedsketchError(f"noise needs a clip norm from {LEAST_CLIP_NORM:g} to {1 / LEAST_CLIP_NORM:g}")
        if not accounting.LEAST_MULTIPLIER <= self.noise_multiplier <= accounting.MOST_MULTIPLIER:
            raise FedsketchError(
                f"the noise multiplier must lie between {accounting.LEAST_MULTIPLIER:g} and "
                f"{accounting.MOST_MULTIPLIER:g}, not {self.noise_multiplier:g}; for no noise use --no-privacy"
            )
        if not accounting.LEAST_DELTA <= self.delta < 1:
            raise FedsketchError(f"delta must be at least {accounting.LEAST_DELTA:g} and below 1, not {self.delta:g}")

    def as_stored(self) -> dict[str, Any]:
        """What `Plan(**...)` reads back."""
        left_out = ("nodes", "exposed_to") if self.counts_nodes else ("nodes", "exposed_to", "counts_nodes")
        return {name: value for name, value in asdict(self).items() if name not in left_out}

    @property
    def steps(self) -> int:
        return self.rounds * self.local_steps

    @property
    def table_bound(self) -> float:
        """With its count, of `count_share * clip_norm` either way, a clipped table has norm `clip_norm`."""
        return math.inf if self.clip_norm is None else self.clip_norm * math.sqrt(1 - self.count_share**2)

    def source(self, *purpose: object) -> Source:
        """Secret, unless the noise is repeatable or there is none."""
        seed = self.cohort_seed if self.noise is None and self.repeatable_seed is None else self.repeatable_seed
        return Source(None if seed is None else repr((seed, *purpose)))

    # Who joins

    @property
    def has_cohorts(self) -> bool:
        return self.unit == "client" and (self.sample_rate < 1 if self.cycle is None else self.cycle > 1)

    @property
    def cohorts_are_secret(self) -> bool:
        return self.has_cohorts and self.noise == "server" and self.cycle is None

    def sample(self, examples: int, client: int, step: int) -> Tensor:
        return self.source("sample", client, step).poisson_sample(examples, self.sample_rate)

    def cohort(self, round: int) -> Sequence[int]:
        """The round's clients, ascending. Only the server draws a secret cohort, and only once."""
        if self.cohorts_are_secret:
            return self.source("cohort", round).poisson_sample(self.clients, self.sample_rate).tolist()
        if self.cycle:
            return range(round % self.cycle, self.clients, self.cycle)
        if self.has_cohorts:
            return cohorts.members(self.cohort_seed, self.clients, self.sample_rate, round)
        return range(self.clients)

    @property
    def schedule(self) -> cohorts.Schedule:
        if self.has_cohorts and self.cycle is None:
            return cohorts.schedule(self.cohort_seed, self.clients, self.sample_rate, self.rounds)
        return cohorts.in_turns(self.clients, self.cycle or 1, self.rounds)

    def min_clients(self, members: int) -> int:
        return quorum_of(members, self.quorum)

    # The noise

    def _secret_shares(self, members: int, nodes: int | None) -> int:
        """The fewest shares in a total that colluders do not know. With no `nodes`, each client is one.

        Nodes that hold a quorum can unmask any client. Its own share is then all that is left.
        """
        if (honest := self.min_clients(members) - self.colluders) < 1:
            raise FedsketchError(
                f"a quorum of {self.min_clients(members)} may be all colluders, and so add no secret noise"
            )
        if nodes is None or nodes >= self.clients:
            return honest
        held = _held_by_colluders(self, nodes)
        size = min(held, key=lambda size: abs(size - members))  # a forecast may ask about a size that no cohort has
        return max(1, min(honest, self.min_clients(members) - held[size]))

    def own_multiplier(self, members: int) -> float:
        """The noise that one member adds. Without the colluders', the shares of a quorum make up the whole."""
        if self.noise != "shared":
            return self.noise_multiplier if self.noise == "worker" else 0.0
        return self.noise_multiplier / math.sqrt(self._secret_shares(members, self.nodes))

    def shortfall(self, nodes: int | None) -> float:
        """By how much shares that are sized for colluding clients must grow for colluding nodes, in the worst round."""
        if self.noise != "shared" or nodes is None:
            return 1.0
        sizes = (size for size in _held_by_colluders(self, nodes) if self.min_clients(size) > self.colluders)
        return math.sqrt(max((self._secret_shares(n, None) / self._secret_shares(n, nodes) for n in sizes), default=1))

    def total_multiplier(self, members: int, present: int) -> float:
        """The noise in a round's sum."""
        if self.noise == "server":
            return self.noise_multiplier
        return self.own_multiplier(members) * math.sqrt(present * self.local_steps)

    def _noised(self, table: Tensor, multiplier: float, *purpose: object) -> Tensor:
        assert self.clip_norm is not None
        return add_noise(table, multiplier * self.clip_norm, self.source(*purpose))

    def leave_client(self, table: Tensor, client: int, step: int, members: int = 1) -> Tensor:
        """A client's clipped table as it may be used. Steps are counted over the whole run."""
        if self.noise in (None, "server"):
            return table
        table = table.double() if self.noise == "shared" else table
        return self._noised(table, self.own_multiplier(members), "worker", client, step)

    def leave_server(self, total: Tensor, round: int) -> Tensor:
        """The sum of the uploads as it may be used."""
        return self._noised(total, self.noise_multiplier, "server", round) if self.noise == "server" else total

    def server_noise(self) -> Callable[[Tensor, int], Tensor]:
        """`leave_server` for one server, whose rounds ascend. It is correlated where the plan has bands."""
        if self.bands == 1 or self.cycle is None:
            return self.leave_server
        return CorrelatedNoise(self.cycle, self.bands, lambda round, zeros: self.leave_server(zeros, round)).added

    # What it earns

    def event(self, rounds: int) -> tuple[float, int]:
        """The sample rate that may be counted on, and the most steps that a unit is exposed to in `rounds` rounds."""
        if self.unit == "example" or self.cohorts_are_secret:
            return self.sample_rate, rounds * self.local_steps
        return 1.0, self.schedule.most_turns[rounds]

    def epsilon(self, rounds: int | None = None) -> float | None:
        """Against whoever sees the model or the broadcasts, after `rounds` rounds. None without noise.

        Under worker noise only the unit's own client's noise counts, so any others may collude.
        """
        if self.noise is None:
            return None
        rate, steps = self.event(self.rounds if rounds is None else rounds)
        secret = self.noise_multiplier / self.shortfall(self.exposed_to)
        return (
            accounting.epsilon(secret, rate, steps, self.delta) if secret >= accounting.LEAST_MULTIPLIER else math.inf
        )

    def epsilon_if_cohorts_are_seen(self) -> float | None:
        """Against whoever also learns which clients took part in which round."""
        if not self.cohorts_are_secret:
            return self.epsilon()
        return accounting.epsilon_if_turns_are_seen(self.noise_multiplier, self.sample_rate, self.rounds, self.delta)

    def epsilon_against_server(self) -> float | None:
        """None where the server is trusted. Under shared noise it must follow the secure sum."""
        return None if self.noise == "server" else self.epsilon()

    def epsilon_against_cheating_server(self) -> float | None:
        """If it breaks the secure sum and reads a client's table, only that client's share of the noise counts.

        That is the least share, as in a simulation, since a run may have been resumed on other nodes.
        """
        if self.noise != "shared":
            return self.epsilon_against_server()
        share = self.noise_multiplier / math.sqrt(self._secret_shares(self.schedule.largest, None))
        if share < accounting.LEAST_MULTIPLIER:
            return math.inf
        return accounting.epsilon(share, *self.event(self.rounds), self.delta)


@lru_cache(maxsize=4)
def _held_by_colluders(plan: Plan, nodes: int) -> dict[int, int]:
    distinct = min(plan.cycle or plan.rounds, plan.rounds) if plan.has_cohorts else 1
    return cohorts.held_by_colluders(map(plan.cohort, range(distinct)), nodes, plan.colluders)
