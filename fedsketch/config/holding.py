"""For how long a hash is held, and whether the model is then kept as tables (docs/methods.md)."""

import math

import torch

from fedsketch.clipping.model import trainable
from fedsketch.config.planning import cycle_of, expected_members
from fedsketch.config.plugins import Chosen
from fedsketch.errors import FedsketchError
from fedsketch.federation.tables import fading_rounds
from fedsketch.optim.base import SGD
from fedsketch.problem.task import Task
from fedsketch.settings import Settings

# All the tables of a run have this many cells for each parameter. Fewer cost accuracy, and more only cost bytes.
_CELLS_IN_ALL = 0.25
_FEW_HASHES = 4  # a short run with small tables gets so many, whatever its momentum
_TABLE_BITS = 8


def _cycle(settings: Settings) -> int:
    """Correlated noise cancels only under one hash, so that is held for whole cycles."""
    return cycle_of(settings) or 1 if (settings.bands or 1) > 1 else 1


def hash_rounds(settings: Settings) -> int:
    return math.ceil((settings.hash_rounds or 1) / _cycle(settings)) * _cycle(settings)


def _why_no_tables(settings: Settings, chosen: Chosen) -> str | None:
    if not chosen.method.is_linear_in_tables(settings.top_k):
        return "a method that is linear in its tables: fresh, aimed or fedavg, without top-k"
    if type(chosen.optimizer) is not SGD:
        return "optimizer sgd, whose steps add up"
    return "tables of one size: give a compression" if settings.compression == "auto" else None


def require_sound(settings: Settings, chosen: Chosen) -> None:
    if (settings.hash_rounds or 1) > 1 and not chosen.method.is_linear_in_tables(None):
        raise FedsketchError(f"hash-rounds has no effect on method {settings.method}: it is for fresh, aimed, fedavg")
    if settings.table_bits and (reason := _why_no_tables(settings, chosen)):
        raise FedsketchError(f"table-bits needs {reason}")


def _has_cohorts(settings: Settings) -> bool:
    return expected_members(settings) < (settings.clients or 1)


def _gains_by_default(settings: Settings, task: Task, small: int) -> bool:
    """Whether there are sampled clients, for whom the weights would be more than a `small` message."""
    if settings.compression in (None, 1) or not _has_cohorts(settings):
        return False
    with torch.random.fork_rng(devices=[]):
        return 4 * sum(p.numel() for p in trainable(task.build_model()).values()) > small


def _default_hold(settings: Settings, in_cells: float) -> int:
    """A hold that is shorter than the momentum's fading gains nothing, and has each round change several tables."""
    rounds, cycle = settings.rounds or 1, _cycle(settings)
    shortest = min(fading_rounds(settings.momentum or 0), math.ceil(rounds / _FEW_HASHES))
    hold = max(math.ceil(rounds / math.ceil(_CELLS_IN_ALL * in_cells)), shortest)
    return max(1, round(hold / cycle)) * cycle


def with_holding(
    settings: Settings, chosen: Chosen, task: Task, in_cells: float, given_bits: int | None, small: int
) -> Settings:
    """A table has `in_cells` times fewer cells than the model. Bits that the user has given hold for all messages."""
    require_sound(settings, chosen)
    held = _with_tables(settings, chosen, task, in_cells, given_bits, small)
    return held.model_copy(update={"hash_rounds": held.hash_rounds or 1}) if _has_cohorts(settings) else held


def _with_tables(
    settings: Settings, chosen: Chosen, task: Task, in_cells: float, given_bits: int | None, small: int
) -> Settings:
    if _why_no_tables(settings, chosen) or not settings.rounds:
        return settings
    if not settings.table_bits and not (
        settings.hash_rounds > 1 if settings.hash_rounds else _gains_by_default(settings, task, small)
    ):
        return settings
    held = settings.model_copy(update={"hash_rounds": settings.hash_rounds or _default_hold(settings, in_cells)})
    bits, rounds = settings.table_bits or given_bits or min(settings.bits or 32, _TABLE_BITS), hash_rounds(held)
    at_once = min(math.ceil(settings.rounds / rounds), 1 + math.ceil(fading_rounds(settings.momentum or 0) / rounds))
    if at_once * bits / 32 < in_cells:
        return held.model_copy(update={"table_bits": bits})
    if settings.table_bits:
        raise FedsketchError(
            f"the {at_once} table(s) that a round changes would be no smaller than the weights: raise compression or "
            "hash-rounds, or lower table-bits"
        )
    return settings
