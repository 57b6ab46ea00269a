"""What the server tells the clients before the first round: the settings and the privacy plan."""

import dataclasses
import json
import math
from dataclasses import dataclass

from fedsketch.errors import FedsketchError
from fedsketch.methods import METHODS
from fedsketch.privacy import accounting
from fedsketch.privacy.plan import Plan
from fedsketch.protocol import wire
from fedsketch.protocol.settings import Settings, parse


def make_plan(settings: Settings, train_size: int) -> Plan:
    """The plan for resolved settings, with the noise calibrated if they name an epsilon."""
    assert settings.batch_size is not None and settings.rounds is not None
    if settings.batch_size > train_size:
        raise FedsketchError(f"batch-size {settings.batch_size} is more than the {train_size} training examples")
    noise, local_steps = settings.noise if settings.privacy else None, settings.local_steps or 1
    METHODS[settings.method].traits.require_accounted(settings.method, noise)
    rate, multiplier = settings.batch_size / train_size, settings.noise_multiplier or 0.0
    if settings.epsilon is not None:
        multiplier = accounting.calibrate(settings.epsilon, rate, settings.rounds * local_steps, settings.delta)
    plan = Plan(
        sample_rate=rate,
        rounds=settings.rounds,
        clip_norm=settings.clip_norm,
        noise=noise,
        noise_multiplier=multiplier,
        delta=settings.delta,
        repeatable_seed=settings.seed if settings.repeatable_noise else None,
        local_steps=local_steps,
    )
    if plan.epsilon() == math.inf:
        raise FedsketchError(
            f"noise-multiplier {multiplier:g} gives an epsilon above {accounting.MOST_EPSILON:g}, which protects "
            "nobody: raise it, or use --no-privacy"
        )
    return plan


@dataclass(frozen=True)
class Setup:
    settings: Settings
    plan: Plan

    def __post_init__(self) -> None:
        """The method and the reports read the settings, and the noise reads the plan. Clients check this too."""
        settings, plan = self.settings, self.plan
        asked = (
            settings.clip_norm,
            settings.rounds,
            settings.local_steps or 1,
            (settings.noise or "unresolved") if settings.privacy else None,
            settings.repeatable_noise,
        )
        if asked != (plan.clip_norm, plan.rounds, plan.local_steps, plan.noise, plan.repeatable_seed is not None):
            raise FedsketchError("the settings and the privacy plan disagree")
        METHODS[settings.method].traits.require_accounted(settings.method, plan.noise)

    @property
    def upload_bits(self) -> int:
        return 32 if self.plan.uploads_await_noise else self.settings.bits

    def as_json(self) -> str:
        return json.dumps({"settings": self.settings.as_mapping(), "plan": dataclasses.asdict(self.plan)})

    @classmethod
    def from_json(cls, text: str) -> "Setup":
        fields = json.loads(text)
        return cls(parse(fields["settings"]), Plan(**fields["plan"]))

    @classmethod
    def from_start(cls, data: bytes) -> "Setup":
        message = wire.decode(data)
        if message.kind != wire.Kind.START:
            raise FedsketchError(f"a client that has not been started received a message of kind {message.kind.name}")
        return cls.from_json(wire.unpack_text(message.tensors["setup"]))
