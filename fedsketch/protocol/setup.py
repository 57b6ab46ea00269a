"""What the server tells the clients before the first round: the settings and the privacy plan."""

import dataclasses
import json
import math
from dataclasses import dataclass

from fedsketch.errors import FedsketchError
from fedsketch.privacy import accounting
from fedsketch.privacy.plan import Plan
from fedsketch.protocol import wire
from fedsketch.protocol.settings import Settings, parse


def make_plan(settings: Settings, train_size: int) -> Plan:
    """The plan for resolved settings, with the noise calibrated if they name an epsilon."""
    assert settings.batch_size is not None and settings.rounds is not None
    if settings.batch_size > train_size:
        raise FedsketchError(f"batch-size {settings.batch_size} is more than the {train_size} training examples")
    rate, multiplier = settings.batch_size / train_size, settings.noise_multiplier or 0.0
    if settings.epsilon is not None:
        multiplier = accounting.calibrate(settings.epsilon, rate, settings.rounds, settings.delta)
    plan = Plan(
        sample_rate=rate,
        rounds=settings.rounds,
        clip_norm=settings.clip_norm,
        noise=settings.noise if settings.privacy else None,
        noise_multiplier=multiplier,
        delta=settings.delta,
        repeatable_seed=settings.seed if settings.repeatable_noise else None,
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
        """The clipper and the reports read the settings, and the noise reads the plan."""
        settings, plan = self.settings, self.plan
        asked = (
            settings.clip_norm,
            settings.rounds,
            settings.noise if settings.privacy else None,
            settings.repeatable_noise,
        )
        if asked != (plan.clip_norm, plan.rounds, plan.noise, plan.repeatable_seed is not None):
            raise FedsketchError("the settings and the privacy plan disagree")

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
