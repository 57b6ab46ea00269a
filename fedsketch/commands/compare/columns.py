"""Which settings tell the groups apart, and how a group's settings and epsilon are written."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from fedsketch.commands.compare.groups import Group, setting_names

UNSET = "-"
# A run stores its settings with the defaults filled in, and does not say which were given. These are the settings
# whose default follows from others (config/defaults.py), with those others. There is no cycle, so leaving out all
# that follow never makes two rows look alike. A setting that is missing here only costs a column.
_SIZE = ("task", "model", "lora-rank", "data-dir", "label", "schema")
_FOLLOWS_FROM = {
    "parameters": _SIZE,
    "tune": ("task", "model", "lora-rank", "label"),
    "context": ("task", "model", "tune", "label"),
    "windows": ("task",),
    "examples": ("task", "data-dir", "unit"),
    "dirichlet-alpha": ("partition",),
    "classes-per-client": ("partition",),
    "sketch-error": ("compression",),
    "least-bytes": ("task", "compression", "unit"),
    "bits": ("task", "model", "method", "compression", "top-k", "unit"),
    "rows": ("task", "model", "method", "compression", "top-k", "unit"),
    "unsketched": ("task", "model", "rows"),
    "candidates": ("method",),
    "error-feedback": ("method",),
    "clip-norm": (*_SIZE, "privacy", "unit"),
    "colluders": ("noise",),
    "quorum": ("noise",),
    "batch-size": ("task", "model", "examples", "unit"),
    "clients-per-round": ("unit", "clients"),
    "cohorts": ("unit", "noise", "clients", "clients-per-round"),
    "bands": ("cohorts", "noise", "clients", "clients-per-round"),
    "local-steps": ("method", "unit"),
    "local-lr": ("unit",),
    "momentum": ("task", "model"),
    "lr": (
        "task", "model", "examples", "clients", "method", "compression", "bits", "privacy", "unit", "epsilon",
        "noise-multiplier", "delta", "noise", "clip-norm", "rounds", "batch-size", "clients-per-round", "cohorts",
        "bands", "local-steps",
    ),
}  # fmt: skip


def _written(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return UNSET if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def _span(values: Iterable[float]) -> str:
    low, *_, high = sorted(2 * list(values))
    return _written(low) if low == high else f"{_written(low)} to {_written(high)}"


def setting_cell(group: Group, name: str) -> str:
    if name == "lr":
        return _span(run.settings["lr"] for run in group.runs)
    if name == "rounds" and group.runs[0].ended_early:
        return f"{_span(run.summary.rounds for run in group.runs)} of {group.settings['rounds']}"
    return _written(group.settings.get(name))


def epsilon_cell(group: Group) -> str:
    """Three decimals and never below the bound, as in a run's statement; or `void` or `none`, and then no number."""
    return group.guarantee if group.epsilon is None else f"{math.ceil(group.epsilon * 1000) / 1000:.15g}"


def heading(name: str) -> str:
    """The setting `epsilon` is what was asked for. The column of that name is what holds."""
    return "target-epsilon" if name == "epsilon" else name


def _varies(groups: Sequence[Group], name: str) -> bool:
    return len({setting_cell(group, name) for group in groups}) > 1


def differing(groups: Sequence[Group]) -> list[str]:
    """The settings that are not the same in all the groups. Rounds that were cut short always count."""
    cut_short = any(group.runs[0].ended_early for group in groups)
    return [name for name in setting_names(groups) if _varies(groups, name) or (name == "rounds" and cut_short)]


def _is_function(groups: Sequence[Group], name: str, inputs: Sequence[Any]) -> bool:
    """Whether groups with the same input always have the same value of the setting."""
    return len(set(zip(inputs, (setting_cell(group, name) for group in groups), strict=True))) == len(set(inputs))


def _told_by_epsilon(groups: Sequence[Group], name: str) -> bool:
    if name == "epsilon":
        return _is_function(groups, name, [epsilon_cell(group) for group in groups])
    private = [group for group in groups if group.guarantee != "none"]
    if name in ("delta", "noise"):
        return not _varies(private, name)
    return name in ("privacy", "repeatable-noise")


def _follows(groups: Sequence[Group], name: str) -> bool:
    sources = [tuple(group.settings.get(source) for source in _FOLLOWS_FROM.get(name, ())) for group in groups]
    return name in _FOLLOWS_FROM and _is_function(groups, name, sources)


def shown_and_following(groups: Sequence[Group]) -> tuple[list[str], list[str]]:
    """The differing settings that a reader needs beside epsilon, and those that only change along with them."""
    names = [name for name in differing(groups) if not _told_by_epsilon(groups, name)]
    following = [name for name in names if _follows(groups, name)]
    return [name for name in names if name not in following], following
