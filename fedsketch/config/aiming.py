"""When the aimed sketch is the default method, and what it needs of a run (docs/aimed.md)."""

import torch

from fedsketch.clipping.model import trainable
from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.settings import Settings

_LEAST_COMPRESSION = 1000  # below this a random fold loses little, and dense bases cost time
_OF_FRESH = ("top_k", "error_feedback", "unsketched", "unsketched_below", "lora_rank", "lr", "clip_norm")
_MESSAGE, _SMALL_MODEL, _USUAL = 32_768, 4096, 10.0  # bytes by default, bytes not worth compressing, and a compression


def _is_the_default(settings: Settings, task: Task) -> bool:
    """Adapters start at zero, where half of them have no gradient to be aimed by.

    A learning rate or a clip norm that is given without a method was chosen for `fresh`, whose tables are not whitened.
    """
    if task.recipe.own_model not in (None, task.build_model):  # the probe was made for another model
        return False
    if "method" in settings.model_fields_set or not task.recipe.probe or task.recipe.before:
        return False
    if settings.compression == "auto" or (settings.rows or 1) > 1:
        return False
    is_free = all(getattr(settings, name) is None for name in _OF_FRESH)
    return is_free and (settings.compression or _LEAST_COMPRESSION) >= _LEAST_COMPRESSION


def with_aiming(settings: Settings, task: Task) -> Settings:
    """For a new run: the method, if the task makes it the default, and then its compression."""
    if _is_the_default(settings, task):
        settings = settings.model_copy(update={"method": "aimed"})
    if settings.method != "aimed":
        return settings
    if task.recipe.before:
        raise FedsketchError(f"method aimed has nothing to add to model {task.model}, which whitens its own inputs")
    if settings.compression:
        return settings
    with torch.random.fork_rng(devices=[]):
        size = 4 * sum(p.numel() for p in trainable(task.build_model()).values())
    compression = max(_USUAL, float(f"{size / _MESSAGE:.2g}")) if size > _SMALL_MODEL else 1.0
    return settings.model_copy(update={"compression": compression})
