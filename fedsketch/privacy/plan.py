"""The plan: one frozen record of numbers, which gives the unit, the cohorts, the mechanism and the epsilon they earn.

Claim: if each unit moves the sum of the sketches by at most `clip_norm`, the noisy sums of all the steps are
(epsilon, delta)-DP for adding or removing one unit. In each step a unit lives on one client and joins independently
at `sample_rate`, so a step is the Poisson-sampled Gaussian mechanism, and all that follows it is post-processing.
Where the sample is no secret, it is the plain Gaussian mechanism, in the steps that the unit joins. docs/privacy.md
has the proofs, also for further stages, and tests/privacy/test_privacy.py measures each premise.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from fedsketch.privacy import accounting, rules
from fedsketch.privacy.cohorts import Cohorts, PublicSample, SecretSample, Turns
from fedsketch.privacy.mechanisms import MECHANISMS, Mechanism
from fedsketch.privacy.randomness import Source
from fedsketch.privacy.stages import AFTER, BEFORE, HELD_OUT, Stage
from fedsketch.privacy.units import UNITS, Unit


@dataclass(frozen=True)
class Plan:
    sample_rate: float  # of the units
    rounds: int
    clip_norm: float | None  # None: nothing is clipped
    noise: str | None  # who adds it, which names the mechanism; None: no privacy
    noise_multiplier: float
    delta: float
    repeatable_seed: int | None = None  # voids the guarantee
    local_steps: int = 1  # releases in a round
    unit: str = "example"
    clients: int = 1
    cohort_seed: int = 0  # for cohorts that are public, and for every draw of a run without privacy
    quorum: float = 1.0  # the share of a cohort without which its round is abandoned
    colluders: int = 1  # nodes whose shares of the noise an observer may know; in a simulation, clients
    count_share: float = 0.0  # how much of the bound goes to counting the units that were not clipped
    cycle: int | None = None  # if clients take turns: each joins one round in this many, and none is sampled
    bands: int = 1  # the rounds of a cycle over which server noise is correlated
    counts_nodes: bool = False  # whether real nodes sized their shares for colluding nodes from the first round on
    stages: tuple[Stage, ...] = ()  # besides the training
    held_out: float = 0.0  # the share of the units that only the last stage reads
    sites_per_unit: int = 1  # the most clients that hold a part of one unit, each of which clips its own
    signed: bool = False  # whether shared noise has the secure sum of one exchange, in place of Bonawitz et al.'s
    # Each process finds these two out for itself. They are neither sent nor stored.
    nodes: int | None = None  # the real nodes that the shares are sized for; None in a simulation
    exposed_to: int | None = None  # real nodes that may have drawn shares which were sized for colluding clients

    def __post_init__(self) -> None:
        rules.require_in_range(self)

    def as_stored(self) -> dict[str, Any]:
        """Fields that release 0.1.0 did not have are left out where they have their defaults."""
        later = ("counts_nodes", "stages", "held_out", "sites_per_unit", "signed")
        left_out = ("nodes", "exposed_to", *(name for name in later if getattr(self, name) == getattr(Plan, name)))
        return {name: value for name, value in asdict(self).items() if name not in left_out}

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> "Plan":
        """On the nodes, nobody's word is taken."""
        stages = tuple(Stage(**stage) for stage in fields.get("stages", ()))
        fields = fields | {"stages": stages, "nodes": None, "exposed_to": None}
        return cls(**fields)

    def for_stage(self, index: int) -> "Plan":
        """A stage is a plan of one round, in which every unit adds a vector of norm 1 at most."""
        one_sum = {"rounds": 1, "local_steps": 1, "sample_rate": 1.0, "clip_norm": 1.0, "count_share": 0.0}
        return replace(self, **one_sum, noise_multiplier=self.stages[index].noise_multiplier, stages=())  # type: ignore[arg-type]

    # Its parts

    @property
    def protected(self) -> Unit:
        """The unit that `unit` names."""
        return UNITS[self.unit]

    @property
    def mechanism(self) -> Mechanism:
        """A new one at each use, since a server's may remember its noise."""
        return MECHANISMS["signed" if self.signed else self.noise](self)

    @property
    def cohorts(self) -> Cohorts:
        if self.protected.within_client or (self.sample_rate == 1 if self.cycle is None else self.cycle == 1):
            return Cohorts(self.clients, self.rounds)
        if self.cycle:
            return Turns(self.clients, self.rounds, self.cycle)
        if self.mechanism.trusts_server:
            return SecretSample(self.clients, self.rounds, self.sample_rate, self.source)
        return PublicSample(self.clients, self.rounds, self.sample_rate, self.cohort_seed)

    def source(self, *purpose: object) -> Source:
        """Randomness for one draw. It is secret, unless the noise is repeatable or there is none."""
        seed = self.cohort_seed if self.noise is None and self.repeatable_seed is None else self.repeatable_seed
        return Source(None if seed is None else repr((seed, *purpose)))

    @property
    def is_void(self) -> bool:
        """Whether anyone who knows the seed can take the noise off."""
        return self.repeatable_seed is not None

    @property
    def steps(self) -> int:
        return self.rounds * self.local_steps

    @property
    def sketch_bound(self) -> float:
        """The norm that a unit's sketch is clipped to. With its count, if any, it then has norm `clip_norm`."""
        return math.inf if self.clip_norm is None else self.clip_norm * math.sqrt(1 - self.count_share**2)

    def min_clients(self, members: int) -> int:
        """How many of a cohort's members must answer."""
        return rules.quorum_of(members, self.quorum)

    def rounds_to_repeat(self, stage: int) -> int | None:
        """How many rounds of training cost at least as much as a stage before them. None if they cannot be compared.

        Unsampled releases compose by the sum of their squared mu, however each was chosen (privacy/filters.py).
        """
        if self.stages[stage].when != BEFORE or self.sample_rate < 1:
            return None
        ratio = (self.noise_multiplier / self.stages[stage].noise_multiplier) ** 2 / self.local_steps
        return math.floor(ratio) + 1 if self.noise else 0

    # What it earns

    def event(self, rounds: int, sites: int = 1) -> tuple[float, int]:
        """The sample rate that may be counted on, and the most steps that a unit is exposed to in `rounds` rounds.

        For a unit that lies on several `sites`, the rate is the chance that any of its parts is sampled.
        """
        rate = self.sample_rate if self.protected.within_client or self.cohorts.secret else 1.0
        return rate if sites == 1 else 1 - (1 - rate) ** sites, self.cohorts.most_turns(rounds) * self.local_steps

    def _mu(self, *when: str) -> float:
        """Of those stages together, for a unit on one client (privacy/gaussian.py)."""
        return math.sqrt(sum(stage.noise_multiplier**-2 for stage in self.stages if stage.when in when))

    def epsilon_of_training(self, share: float, rounds: int) -> float:
        """For a unit that is trained on, if only `share` of the noise's deviation is unknown to the observer.

        The parts of a unit that lies on several clients are bounded as if all were sampled whenever one is. If their
        ids differ, some may be held out and the others not, so every such split is tried.
        """
        if share * self.noise_multiplier < accounting.LEAST_MULTIPLIER:
            return math.inf
        reach, ended = self.mechanism.reach, rounds == self.rounds
        trained, held_out = self._mu(BEFORE, *[AFTER] * ended) / share, self._mu(HELD_OUT) * ended / share
        return max(
            accounting.epsilon_with_gaussians(
                math.hypot(reach(sites) * trained, reach(self.sites_per_unit - sites) * held_out),
                share * self.noise_multiplier / reach(sites),
                *self.event(rounds, sites),
                self.delta,
            )
            for sites in range(1 if held_out else self.sites_per_unit, self.sites_per_unit + 1)
        )

    def epsilon_with(self, share: float, rounds: int | None = None) -> float:
        """For any unit. The stages after the training count only once all its rounds are done."""
        rounds = self.rounds if rounds is None else rounds
        held_out = self._mu(HELD_OUT) * (rounds == self.rounds) * self.mechanism.reach(self.sites_per_unit) / share
        return max(
            self.epsilon_of_training(share, rounds), accounting.epsilon_with_gaussians(held_out, 1, 1, 0, self.delta)
        )

    def epsilon(self, rounds: int | None = None) -> float | None:
        """Against whoever sees the model or the broadcasts, after `rounds` rounds. None without noise."""
        return self.epsilon_with(self.mechanism.secret_share(), rounds) if self.noise else None

    def epsilon_if_cohorts_are_seen(self) -> float | None:
        """Against whoever also learns which clients took part in which round."""
        if not self.cohorts.secret:
            return self.epsilon()
        return accounting.epsilon_if_turns_are_seen(self.noise_multiplier, self.sample_rate, self.rounds, self.delta)

    def epsilon_against_server(self) -> float | None:
        """Against a server that follows the protocol. None where the server is trusted."""
        return None if self.mechanism.trusts_server else self.epsilon()

    def epsilon_against_cheating_server(self) -> float | None:
        """Against a server that reads one client's upload, so that only that client's noise counts."""
        return None if self.epsilon_against_server() is None else self.epsilon_with(self.mechanism.own_share())
