"""Puts the runs that repeat one experiment into a group, and sums up each group's results."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedsketch.commands.compare.runs import Run
from fedsketch.settings import OF_ONE_COMMAND, Settings, flag_name

_NOT_OF_THE_EXPERIMENT = {
    *map(flag_name, OF_ONE_COMMAND), "seed", "device", "microbatch", "eval-every", "checkpoint-every", "timeout",
    "compressibility",
}  # fmt: skip
_DOWNLOADED = ("digits", "mnist", "fashion-mnist", "cifar10")  # their data-dir is only where the files are kept
_LR_ROUNDING = 0.011  # two default learning rates, each of three digits, can be this far from their true ratio


def _experiment(run: Run) -> dict[str, Any]:
    """The settings that shape a run's results. Of objects that were given from Python, only the sizes are known."""
    settings, idle = run.settings, set(_NOT_OF_THE_EXPERIMENT)
    if settings["task"] in _DOWNLOADED:
        idle.add("data-dir")
    if settings["partition"] != "dirichlet":
        idle.add("dirichlet-alpha")
    if settings["partition"] != "classes":
        idle.add("classes-per-client")
    if run.summary.guarantee == "none":
        idle |= {"delta", "noise", "repeatable-noise"}
    kept = {name: value for name, value in settings.items() if name not in idle}
    if settings["task"] == "python" and isinstance(settings.get("batch-size"), int):
        kept["examples"] = round(settings["batch-size"] / run.summary.sample_rate)
    return kept | {"parameters": run.summary.parameters}


@dataclass(frozen=True)
class Group:
    """Runs of one experiment. They share their guarantee's kind, unit and delta, and the names of their metrics."""

    runs: Sequence[Run]
    settings: dict[str, Any]

    @property
    def guarantee(self) -> str:
        return self.runs[0].summary.guarantee

    @property
    def epsilon(self) -> float | None:
        """The largest of the runs', which holds for each of them; None unless the guarantee holds."""
        epsilons = (run.summary.planned_epsilon or run.summary.epsilon or 0.0 for run in self.runs)
        return max(epsilons) if self.guarantee == "holds" else None

    @property
    def metrics(self) -> list[str]:
        return list(self.runs[0].summary.metrics)

    def score(self, metric: str) -> tuple[float, float | None]:
        """The mean, and the sample standard deviation if there are several runs. One that blew up makes it nan."""
        values = [value for run in self.runs if (value := run.summary.metrics[metric]) is not None]
        if len(values) < len(self.runs):
            return math.nan, None
        return statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None

    def traffic(self) -> dict[str, float]:
        """Mean bytes for one client: each way in a round, and both ways in all the rounds."""
        summaries = [run.summary for run in self.runs]
        return {
            "upload": statistics.mean(x.upload_bytes for x in summaries),
            "download": statistics.mean(x.download_bytes for x in summaries),
            "total": statistics.mean((x.upload_bytes + x.download_bytes) * x.rounds for x in summaries),
        }

    def caveats(self) -> Iterator[str]:
        """What a reader should know that the group's row does not show."""
        by_seed: dict[int, Run] = {}
        for run in self.runs:
            summary, first = run.summary, by_seed.setdefault(run.settings["seed"], run)
            # Secret noise makes a new trial of the same seed. From Python, a second run may be another experiment.
            if first is not run and (summary.guarantee != "holds" or run.settings["task"] == "python"):
                yield f"{run.folder} is averaged with {first.folder}, which has the same settings and the same seed"
            if lost := summary.rounds - summary.updates:
                yield f"{run.folder} abandoned or lost {lost} of its {summary.rounds} rounds"
            if broken := [name for name, value in summary.metrics.items() if value is None]:
                yield f"{run.folder} has no finite {', '.join(broken)}"
            if summary.not_private and summary.guarantee == "holds":
                yield f"the guarantee does not cover these parts of {run.folder}: {', '.join(summary.not_private)}"


def _split_by_lr(runs: Sequence[Run]) -> list[list[Run]]:
    """Splits runs that agree on all else by their learning rate, unless only their seed set it.

    Public cohorts that are sampled follow from the seed. So does the noise that they need, and the default learning
    rate is inversely proportional to that. A rate that was given stays the same while the noise changes.
    """
    by_lr: dict[float, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.settings["lr"]):
        by_lr[run.settings["lr"]].append(run)

    def scale_with_noise(both: list[Run]) -> bool:
        steps = [run.settings["lr"] * run.summary.noise_multiplier for run in both]
        noises = {run.summary.noise_multiplier for run in both}
        sampled = both[0].settings.get("cohorts") == "sampled"
        return sampled and len(noises) > 1 and math.isclose(min(steps), max(steps), rel_tol=_LR_ROUNDING)

    parts: list[list[Run]] = []
    for same in by_lr.values():
        if part := next((part for part in parts if scale_with_noise(part + same)), None):
            part.extend(same)
        else:
            parts.append(same)
    return parts


def _sort_key(value: Any) -> tuple[int, Any]:
    """Unset first, then numbers by size, then text."""
    return (0, 0) if value is None else (2, value) if isinstance(value, str) else (1, value)


def setting_names(groups: Sequence[Group]) -> list[str]:
    """All that any of the groups has, in the order of the command's help."""
    present = dict.fromkeys(name for group in groups for name in group.settings)
    return [name for name in dict.fromkeys([*map(flag_name, Settings.model_fields), *present]) if name in present]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Sorted by their settings. A run that ended early is never averaged with one that played all its rounds."""
    alike: dict[Hashable, list[Run]] = defaultdict(list)
    for run in runs:
        summary, settings = run.summary, frozenset((_experiment(run) | {"lr": None}).items())
        guarantee = (summary.guarantee, summary.unit, summary.delta)
        alike[settings, guarantee, frozenset(summary.metrics), run.ended_early].append(run)
    groups = [
        Group(sorted(part, key=lambda run: run.settings["seed"]), _experiment(part[0]))
        for each in alike.values()
        for part in _split_by_lr(each)
    ]
    names = setting_names(groups)
    return sorted(groups, key=lambda x: ([_sort_key(x.settings.get(name)) for name in names], x.runs[0].ended_early))
