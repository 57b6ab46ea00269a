"""summary.json (docs/formats.md), and the same in words."""

import math
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedsketch import __version__
from fedsketch.federation.server import Server
from fedsketch.privacy.plan import Plan
from fedsketch.problem.task import Task
from fedsketch.reports import compressibility
from fedsketch.reports.history import Record
from fedsketch.reports.statement import privacy_statement
from fedsketch.settings import PATHS, Settings, flag_name

FORMAT = 1


def size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def headline(metrics: dict[str, float]) -> str:
    """The one metric that progress lines show."""
    name = next((name for name in ("perplexity", "accuracy") if name in metrics), next(iter(metrics), None))
    if name is None:
        return "no test set"
    return f"accuracy {metrics[name]:.1%}" if name == "accuracy" else f"{name} {metrics[name]:.4g}"


def statement(server: Server, task: Task) -> list[str]:
    warning = [compressibility.WARNING] if server.setup.settings.compressibility else []
    return privacy_statement(server.setup.plan, task.train_size, task.example, server.replica.round) + warning


def _number(value: float | None) -> float | None:
    """JSON has no infinity."""
    return value if value is not None and math.isfinite(value) else None


def guarantee(plan: Plan) -> dict[str, Any]:
    return {
        "guarantee": "none" if plan.noise is None else "holds" if plan.repeatable_seed is None else "void",
        "epsilon": plan.epsilon(),
        "epsilon_if_cohorts_are_seen": _number(plan.epsilon_if_cohorts_are_seen()),
        "epsilon_against_server": plan.epsilon_against_server(),
        "epsilon_against_cheating_server": _number(plan.epsilon_against_cheating_server()),
        "delta": plan.delta if plan.noise else None,
        **{name: getattr(plan, name) for name in ("unit", "noise", "noise_multiplier", "clip_norm", "sample_rate")},
        "rounds": plan.rounds,
        "local_steps": plan.local_steps,
    }


def _published(settings: Settings) -> dict[str, Any]:
    """What settings.toml holds, with `_` for `-` and without paths: a summary is made to be passed on alone."""
    paths = set(map(flag_name, PATHS))
    values = {key.replace("-", "_"): value for key, value in settings.as_stored().items() if key not in paths}
    if settings.model and "/" in settings.model and Path(settings.model).expanduser().is_dir():
        values["model"] = Path(settings.model).name
    return values


def _history(plan: Plan, records: list[Record]) -> list[Record]:
    if plan.exposed_to:  # epsilon rose when the nodes became known, and so did that of the rounds before
        records = [record | {"epsilon": plan.epsilon(record["round"])} for record in records]
    return [{name: _number(value) for name, value in record.items()} for record in records]


def summarise(
    server: Server, task: Task, metrics: dict[str, float], totals: dict[str, Any], kernels: set[str]
) -> dict[str, Any]:
    plan, settings, played = server.setup.plan, server.setup.settings, max(totals["played"], 1)
    return {
        "format": FORMAT,
        "fedsketch": __version__,
        **{name: _number(metrics.get(name)) for name in ("accuracy", "loss")},
        "metrics": {name: _number(value) for name, value in metrics.items()},
        **guarantee(plan),
        "epsilon": plan.epsilon(server.replica.round),  # these two are less than the plan's if the run ended early
        "rounds": server.replica.round,
        "planned_epsilon": plan.epsilon(),
        "planned_rounds": plan.rounds,
        "updates": server.replica.applied,
        "faults": None if plan.cohorts_are_secret else totals["faults"],  # they would show who was in a cohort
        "not_private": [compressibility.FOLDER] if settings.compressibility else [],
        "clients": settings.clients,
        "method": settings.method,
        "engine": settings.engine,
        "parameters": server.replica.weights.numel(),
        "upload_bytes": totals["upload"] / played,
        "download_bytes": totals["download"] / played,
        "kernels": "+".join(sorted(kernels)),
        "seconds": totals["seconds"],
        "privacy_statement": " ".join(statement(server, task)),
        "settings": _published(settings),
        "history": _history(plan, totals["history"]),
    }


def result(summary: dict[str, Any], metrics: dict[str, float]) -> str:
    dense, up, down = 4 * summary["parameters"], max(summary["upload_bytes"], 1), max(summary["download_bytes"], 1)
    lost = summary["rounds"] - summary["updates"]
    return (
        f"{f'Test {headline(metrics)}' if metrics else 'Done'} after {summary['rounds']} rounds"
        f"{f', {lost} of them abandoned or lost,' if lost else ''} in {summary['seconds']:.1f} s. "
        f"In a round each client that took part sent {size(up)} and received {size(down)}; the float32 model, at "
        f"{size(dense)}, is {dense / up:.1f} and {dense / down:.1f} times that."
    )
