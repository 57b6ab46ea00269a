"""Defaults that depend on the task, the model, the method and the noise."""

from dataclasses import dataclass

from fedsketch.protocol.settings import Settings


@dataclass(frozen=True)
class _Recipe:
    rounds: int
    batch_size: int
    compression: float
    step: float


_RECIPES = {
    ("digits", "mlp"): _Recipe(100, 360, 10, 0.3),
    ("fashion-mnist", "mlp"): _Recipe(1172, 2048, 64, 0.8),
    ("fashion-mnist", "cnn"): _Recipe(1172, 2048, 10, 0.4),
    ("fashion-mnist", "cnn-wide"): _Recipe(1172, 2048, 64, 0.8),
}


def resolve(settings: Settings, train_size: int) -> Settings:
    recipe = _RECIPES[settings.task, settings.model]
    rounds = settings.rounds or recipe.rounds
    clip_norm = settings.clip_norm or (0.1 if settings.privacy else None)
    return settings.model_copy(update={
        "rounds": rounds,
        "batch_size": settings.batch_size or min(recipe.batch_size, train_size),
        "compression": settings.compression or (1.0 if settings.method == "none" else float(recipe.compression)),
        "rows": settings.rows or (5 if settings.method == "fetchsgd" else 1),
        "clip_norm": clip_norm,
        "epsilon": settings.epsilon or (3.0 if settings.privacy and settings.noise_multiplier is None else None),
        "eval_every": settings.eval_every or max(1, rounds // 20),
        "lr": settings.lr or recipe.step / (clip_norm or 1),
    })
