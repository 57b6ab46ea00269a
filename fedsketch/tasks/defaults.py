"""Defaults that depend on the task, the model, the method and the noise."""

import math
from dataclasses import dataclass

from fedsketch.errors import FedsketchError
from fedsketch.methods import METHODS
from fedsketch.privacy.plan import Plan
from fedsketch.protocol.settings import Settings, spelled


@dataclass(frozen=True)
class _Recipe:
    rounds: int
    batch_size: int
    compression: float
    step: float  # the best learning rate times the clip norm, for the above at epsilon 3
    drift: float  # `_drift` of that run
    unclipped_lr: float


_RECIPES = {
    ("digits", "mlp"): _Recipe(100, 360, 10.0, step=0.28, drift=0.102, unclipped_lr=0.1),
    ("fashion-mnist", "mlp"): _Recipe(1172, 2048, 64.0, step=0.8, drift=0.030, unclipped_lr=0.03),
    ("fashion-mnist", "cnn"): _Recipe(1172, 2048, 10.0, step=0.4, drift=0.030, unclipped_lr=0.03),
    ("fashion-mnist", "cnn-wide"): _Recipe(1172, 2048, 64.0, step=0.8, drift=0.030, unclipped_lr=0.03),
}
# Factors on the learning rate, with clipping and without. Methods that clear momentum need more, and those that
# apply a late or noisy error need less.
_GAINS = {
    "fetchsgd": (8.0, 8.0),
    "true-topk": (3.0, 2.0),
    "sketched-sgd": (1.0, 0.3),
    "tophcs": (0.1, 0.2),
    "local-topk": (3.0, 2.0),
    "pkk": (1.5, 1.0),
    "random-k": (2.0, 0.5),
    "fedavg": (2.0, 1.0),
}
_SIGN_WALK = 0.1  # how far signum's steps would carry a weight at random


def _refuse_idle_settings(settings: Settings) -> None:
    for name in Settings.model_fields:
        users = [method for method, kind in METHODS.items() if name in kind.takes]
        neutral = (None, 1) if name in ("compression", "rows") else (None,)
        if users and settings.method not in users and getattr(settings, name) not in neutral:
            raise FedsketchError(
                f"{spelled(name)} has no effect on method {settings.method}: it is for {', '.join(users)}"
            )


def resolve(settings: Settings, train_size: int) -> Settings:
    """Fills in every default but the learning rate, which needs the plan."""
    _refuse_idle_settings(settings)
    recipe, method = _RECIPES[settings.task, settings.model], METHODS[settings.method]
    local_steps = settings.local_steps or method.takes.get("local_steps", 1)
    rounds = settings.rounds or math.ceil(recipe.rounds / local_steps)
    defaults = {
        "rounds": rounds,
        "batch_size": min(recipe.batch_size, train_size),
        "compression": recipe.compression if "compression" in method.takes else None,
        "noise": method.traits.least_noise,
        "clip_norm": 0.1 if settings.privacy else None,
        "epsilon": 3.0 if settings.privacy and settings.noise_multiplier is None else None,
        "eval_every": max(1, rounds // 20),
        **{name: value for name, value in method.takes.items() if value is not None},
    }
    return settings.model_copy(update={k: v for k, v in defaults.items() if getattr(settings, k) is None})


def _drift(settings: Settings, plan: Plan) -> float:
    """The deviation of all the noise that a weight gathers, at a step of 1."""
    assert settings.batch_size is not None
    draws = plan.steps * (settings.clients if plan.noise == "worker" else 1)
    return plan.noise_multiplier * math.sqrt(draws) / settings.batch_size


def with_learning_rate(settings: Settings, plan: Plan) -> Settings:
    """The default keeps the noise in the weights at the recipe's level, and falls slowly with compression."""
    if settings.lr is not None:
        return settings
    recipe = _RECIPES[settings.task, settings.model]
    clipped_gain, unclipped_gain = _GAINS.get(settings.method, (1.0, 1.0))
    if settings.method == "signum":  # a sign has one size, whatever the clip norm and the noise
        lr = _SIGN_WALK / math.sqrt(plan.rounds)
    elif plan.clip_norm is None:
        lr = unclipped_gain * recipe.unclipped_lr
    else:
        lr = clipped_gain * recipe.step / plan.clip_norm / max(_drift(settings, plan) / recipe.drift, 2 / 3)
    lr *= min(1, recipe.compression / (settings.compression or 1)) ** 0.25
    return settings.model_copy(update={"lr": float(f"{lr:.3g}")})
