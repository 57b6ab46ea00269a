"""Defaults that depend on the task, the model, the method and the noise."""

import math
from dataclasses import dataclass

from fedsketch.privacy.plan import Plan
from fedsketch.protocol.settings import Settings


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
_GAINS = {"fetchsgd": 8.0}  # it moves few coordinates in a round, and clears their momentum


def resolve(settings: Settings, train_size: int) -> Settings:
    """Fills in every default but the learning rate, which needs the plan."""
    recipe = _RECIPES[settings.task, settings.model]
    rounds = settings.rounds or recipe.rounds
    defaults = {
        "rounds": rounds,
        "batch_size": min(recipe.batch_size, train_size),
        "compression": 1.0 if settings.method == "none" else recipe.compression,
        "rows": 5 if settings.method == "fetchsgd" else 1,
        "clip_norm": 0.1 if settings.privacy else None,
        "epsilon": 3.0 if settings.privacy and settings.noise_multiplier is None else None,
        "eval_every": max(1, rounds // 20),
    }
    return settings.model_copy(update={k: v for k, v in defaults.items() if getattr(settings, k) is None})


def _drift(settings: Settings, plan: Plan) -> float:
    """The deviation of all the noise that a weight gathers, at a step of 1."""
    assert settings.batch_size is not None
    draws = plan.rounds * (settings.clients if plan.noise == "worker" else 1)
    return plan.noise_multiplier * math.sqrt(draws) / settings.batch_size


def with_learning_rate(settings: Settings, plan: Plan) -> Settings:
    """The default keeps the noise in the weights at the recipe's level, and falls slowly with compression."""
    if settings.lr is not None:
        return settings
    assert settings.compression is not None
    recipe = _RECIPES[settings.task, settings.model]
    if plan.clip_norm is None:
        lr = recipe.unclipped_lr
    else:
        lr = recipe.step / plan.clip_norm / max(_drift(settings, plan) / recipe.drift, 2 / 3)
    lr *= min(1, recipe.compression / settings.compression) ** 0.25 * _GAINS.get(settings.method, 1)
    return settings.model_copy(update={"lr": float(f"{lr:.3g}")})
