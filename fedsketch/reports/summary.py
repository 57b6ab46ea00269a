"""summary.json (docs/formats.md), and the same in words."""

import math
from typing import Any

from tqdm import tqdm

from fedsketch import __version__
from fedsketch.federation.replica import Replica
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.stages import HELD_OUT
from fedsketch.privacy.units import UNITS
from fedsketch.problem.evaluation import as_data
from fedsketch.problem.task import Task
from fedsketch.reports import compressibility
from fedsketch.reports.history import Record
from fedsketch.reports.outline import Outline
from fedsketch.reports.statement import privacy_statement

FORMAT = 1


def size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def headline(metrics: dict[str, float], intervals: dict[str, list[float]] | None = None) -> str:
    """The one metric that progress lines show, with its interval if it has one."""
    ranked = ["auroc", "accuracy"] if "true_rate" in metrics else ["accuracy", "auroc"]  # with two classes, or more
    name = next((name for name in ("perplexity", *ranked, "r2") if name in metrics), next(iter(metrics), None))
    if name is None:
        return "no test set"
    form = ".1%" if name == "accuracy" else ".4g"
    ends = " to ".join(format(end, form) for end in (intervals or {}).get(name, ()))
    return f"{name} {metrics[name]:{form}}" + f" (95% interval {ends})" * bool(ends)


def statement(replica: Replica, task: Task, outline: Outline) -> list[str]:
    warning = [compressibility.WARNING] if outline.charts_gradients else []
    return privacy_statement(replica.setup.plan, task.train_size, task.example, replica.round) + warning


def _number(value: float | None) -> float | None:
    """JSON has no infinity."""
    return value if value is not None and math.isfinite(value) else None


def guarantee(plan: Plan) -> dict[str, Any]:
    return {
        "guarantee": "none" if plan.noise is None else "void" if plan.is_void else "holds",
        "epsilon": plan.epsilon(),
        "epsilon_if_cohorts_are_seen": _number(plan.epsilon_if_cohorts_are_seen()),
        "epsilon_against_server": plan.epsilon_against_server(),
        "epsilon_against_cheating_server": _number(plan.epsilon_against_cheating_server()),
        "delta": plan.delta if plan.noise else None,
        **{name: getattr(plan, name) for name in ("unit", "noise", "noise_multiplier", "clip_norm", "sample_rate")},
        "rounds": plan.rounds,
        "local_steps": plan.local_steps,
    }


def stages_of(plan: Plan) -> list[dict[str, Any]]:
    return [
        {"name": stage.name, "when": stage.when, "noise_multiplier": stage.noise_multiplier if plan.noise else 0.0}
        for stage in plan.stages
    ]


def _history(plan: Plan, records: list[Record]) -> list[Record]:
    if plan.exposed_to:  # epsilon rose when the nodes became known, and so did that of the rounds before
        records = [record | {"epsilon": plan.epsilon(record["round"])} for record in records]
    return [{name: _number(value) for name, value in record.items()} for record in records]


def held_out_scores(replica: Replica) -> dict[str, Any] | None:
    """The private evaluation's metrics, intervals and curves, once there are any."""
    stages = replica.setup.plan.stages
    return next((as_data(x) for index, x in replica.results.items() if stages[index].when == HELD_OUT), None)


def summarise(
    replica: Replica, task: Task, outline: Outline, metrics: dict[str, float], totals: dict[str, Any]
) -> dict[str, Any]:
    plan, played = replica.setup.plan, max(totals["played"], 1)
    return {
        "format": FORMAT,
        "fedsketch": __version__,
        **{name: _number(metrics.get(name)) for name in ("accuracy", "loss")},
        "metrics": {name: _number(value) for name, value in metrics.items()},
        **guarantee(plan),
        "epsilon": plan.epsilon(replica.round),  # these two are less than the plan's if the run ended early
        "rounds": replica.round,
        "planned_epsilon": plan.epsilon(),
        "planned_rounds": plan.rounds,
        "updates": replica.applied,
        "faults": None if plan.cohorts.secret else totals["faults"],  # they would show who was in a cohort
        "not_private": [compressibility.FOLDER] * outline.charts_gradients + list(outline.not_private),
        "clients": plan.clients,
        "method": outline.settings["method"],
        "engine": outline.engine,
        "parameters": replica.weights.numel(),
        "upload_bytes": totals["upload"] / played,
        "download_bytes": totals["download"] / played,
        "kernels": "+".join(sorted(totals["kernels"])),
        "seconds": totals["seconds"],
        "privacy_statement": " ".join(statement(replica, task, outline)),
        "settings": outline.settings,
        "held_out": held_out_scores(replica),
        "stages": [stage | totals["stages"].get(stage["name"], {}) for stage in stages_of(plan)],
        "history": _history(plan, totals["history"]),
    }


def _why_no_metrics(summary: dict[str, Any]) -> str:
    if not summary["planned_rounds"]:
        return ""
    if not any(stage["when"] == HELD_OUT for stage in summary["stages"]):
        remedy = ", or --holdout" * UNITS[summary["unit"]].within_client
        return f" There are no metrics, as the run has no test set and holds no units out: give a test set{remedy}."
    if summary["held_out"] is None:
        return " There are no metrics, as the run ended without its evaluation."
    return " There are no metrics, as the held-out units are too few to be told from the noise."


def result(summary: dict[str, Any], metrics: dict[str, float]) -> str:
    dense, up, down = 4 * summary["parameters"], max(summary["upload_bytes"], 1), max(summary["download_bytes"], 1)
    lost = summary["rounds"] - summary["updates"]
    held_out = summary["held_out"] or {}
    intervals = held_out["intervals"] if held_out.get("metrics") == metrics else None
    return (
        f"{f'Test {headline(metrics, intervals)}' if metrics else 'Done'} after {summary['rounds']} rounds"
        f"{f', {lost} of them abandoned or lost,' if lost else ''} in {summary['seconds']:.1f} s. "
        f"In a round each client that took part sent {size(up)} and received {size(down)}; the float32 model, at "
        f"{size(dense)}, is {dense / up:.1f} and {dense / down:.1f} times that."
        f"{'' if metrics else _why_no_metrics(summary)}"
    )
