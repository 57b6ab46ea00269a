"""What the server tells the clients before the first round: the settings and the privacy plan."""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from functools import cached_property

from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.methods import METHODS
from fedsketch.privacy import accounting, secure_sum
from fedsketch.privacy.plan import Plan
from fedsketch.settings import Settings, parse, with_first_defaults
from fedsketch.sketch.quantising import SCALE_BITS

_COUNT_ERROR = 0.05  # the deviation that the noisy share of unclipped units should have
_COUNT_SHARES = (0.01, 0.3)  # the most takes 5% off the table's bound
_FRAMING = 384  # bytes of headers in a round, either way


def expected_units(settings: Settings) -> int:
    """In a step. Sums are divided by this, which is public, and never by the real number."""
    expected = settings.batch_size if settings.unit == "example" else settings.clients_per_round
    assert expected is not None
    return expected


def cycle_of(settings: Settings) -> int | None:
    """The rounds in which cyclic cohorts give every client a turn."""
    return max(1, round((settings.clients or 1) / expected_units(settings))) if settings.cohorts == "cyclic" else None


def _plan_with(settings: Settings, rate: float, multiplier: float, count_share: float) -> Plan:
    assert settings.rounds and settings.clients and settings.quorum
    if settings.privacy and settings.noise is None:
        raise FedsketchError("the settings do not say who adds the noise")
    return Plan(
        sample_rate=rate,
        rounds=settings.rounds,
        clip_norm=settings.clip_norm,
        noise=settings.noise if settings.privacy else None,
        noise_multiplier=multiplier,
        delta=settings.delta,
        repeatable_seed=settings.seed if settings.repeatable_noise else None,
        local_steps=settings.local_steps or 1 if settings.unit == "example" else 1,
        unit=settings.unit,
        clients=settings.clients,
        cohort_seed=settings.seed,
        quorum=settings.quorum,
        colluders=settings.colluders or 1,
        count_share=count_share if settings.clip_quantile else 0.0,
        cycle=cycle_of(settings),
        bands=settings.bands or 1,
    )


def make_plan(settings: Settings, train_size: int) -> Plan:
    """The plan for resolved settings, with the noise calibrated if they name an epsilon."""
    assert settings.clients is not None
    expected, by_example = expected_units(settings), settings.unit == "example"
    if by_example and expected > train_size:
        raise FedsketchError(f"batch-size {expected} is more than the {train_size} training examples")
    if not by_example and expected > settings.clients:
        raise FedsketchError(f"clients-per-round {expected} is more than the {settings.clients} clients")
    noise = settings.noise if settings.privacy else None
    METHODS[settings.method].traits.require_accounted(settings.method, settings.unit, noise)
    rate = expected / (train_size if by_example else settings.clients)
    multiplier = float(settings.privacy) if settings.noise_multiplier is None else settings.noise_multiplier
    plan = _plan_with(settings, rate, multiplier, 0.0)
    members = settings.clients if by_example else expected
    if noise == "shared":
        for size in (members, plan.schedule.largest):
            secure_sum.require_sound(size, plan.min_clients(size), plan.colluders)
    if settings.epsilon is not None:
        multiplier = accounting.calibrate(settings.epsilon, *plan.event(plan.rounds), settings.delta)
        plan = _plan_with(settings, rate, multiplier, 0.0)
    share = plan.total_multiplier(members, members) / (2 * _COUNT_ERROR * expected * plan.local_steps)
    plan = _plan_with(settings, rate, multiplier, min(max(share, _COUNT_SHARES[0]), _COUNT_SHARES[1]))
    if plan.epsilon() == math.inf:
        raise FedsketchError(
            f"noise-multiplier {multiplier:g} gives an epsilon above {accounting.MOST_EPSILON:g}, which protects "
            "nobody: raise it, or use --no-privacy"
        )
    return replace(plan, counts_nodes=noise == "shared")


@dataclass(frozen=True)
class Setup:
    settings: Settings
    plan: Plan

    def __post_init__(self) -> None:
        """The method and the reports read the settings, and the noise reads the plan. Clients check this too."""
        settings, plan, traits = self.settings, self.plan, METHODS[self.settings.method].traits
        implied = _plan_with(settings, plan.sample_rate, plan.noise_multiplier, plan.count_share)
        if replace(plan, counts_nodes=False, nodes=None, exposed_to=None) != implied:
            raise FedsketchError("the settings and the privacy plan disagree")
        traits.require_accounted(settings.method, plan.unit, plan.noise)
        if plan.bands > 1 and settings.compression == "auto":
            raise FedsketchError("correlated noise needs tables of one size: give a compression, or --bands 1")
        if plan.cohorts_are_secret and settings.bits not in (None, 32):
            raise FedsketchError("each member's rounding would show the size of a secret cohort: use --bits 32")
        if plan.has_cohorts and traits.remembers:
            raise FedsketchError(
                f"sampled clients keep no state, and method {settings.method} needs their memory: use fresh, or "
                f"--clients-per-round {plan.clients}"
            )

    def among(self, nodes: int | None, exposed_to: int | None = None) -> "Setup":
        """The same run on so many real nodes, each of which knows all its clients' shares of the noise."""
        if self.plan.noise != "shared":
            return self
        return Setup(self.settings, replace(self.plan, nodes=nodes, exposed_to=exposed_to))

    @property
    def expected(self) -> int:
        return expected_units(self.settings)

    @property
    def members(self) -> int:
        """Expected in a cohort."""
        return self.expected if self.plan.unit == "client" else self.plan.clients

    def grid(self, members: int) -> secure_sum.Grid:
        """For the secure sum. A batch exceeds the size that is allowed for with a chance below 1e-20."""
        plan = self.plan
        assert plan.clip_norm is not None
        units = members if plan.unit == "client" else self.expected + 10 * math.sqrt(self.expected) + 40
        return secure_sum.Grid.fitting(plan.own_multiplier(members) * plan.clip_norm, units * plan.clip_norm, members)

    def terms(self, round: int, cells: int) -> secure_sum.Terms:
        cohort = tuple(self.plan.cohort(round))
        secure_sum.require_sound(len(cohort), self.plan.min_clients(len(cohort)), self.plan.colluders)
        # A node relies on the others' shares. If they size them for other nodes, its keys do not fit theirs.
        nodes = f" {self.plan.nodes}" if 1 < (self.plan.nodes or 1) < self.plan.clients else ""
        context = hashlib.sha256(f"{round} {self.as_json()}{nodes}".encode()).digest()
        return secure_sum.Terms(cohort, self.plan.min_clients(len(cohort)), cells, self.grid(len(cohort)).bits, context)

    @cached_property
    def bits(self) -> int:
        """Of a value in the larger of a round's messages. It sizes the table, so it does not depend on the nodes."""
        bits, plan = self.settings.bits or 32, self.plan
        return max(bits, self.among(None).grid(plan.schedule.largest).bits) if plan.noise == "shared" else bits

    def in_cells(self, compression: float, parameters: int) -> float:
        """How much fewer cells than parameters a table has. Where both messages are tables, fewer bits buy more."""
        if compression == 1 or not self.settings.sends_tables:
            return compression
        allowed = 4 * parameters / compression
        cells = 8 * (allowed - min(_FRAMING, allowed / 6)) / (self.bits + SCALE_BITS * (self.bits < 32))
        return max(1, parameters / cells)

    def as_json(self) -> str:
        return self._json

    @cached_property
    def _json(self) -> str:
        return json.dumps({"settings": self.settings.as_stored(), "plan": self.plan.as_stored()})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Setup":
        fields = json.loads(text)
        plan = replace(Plan(**fields["plan"]), nodes=None, exposed_to=None)  # on these, nobody's word is taken
        return cls(parse(with_first_defaults(fields["settings"])), plan)

    @classmethod
    def from_start(cls, start: wire.Message) -> "Setup":
        return cls.from_json(wire.unpack_bytes(start.tensors["setup"]))
