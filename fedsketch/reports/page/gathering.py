"""Gathers a page's facts from a finished run. It reads the plan, the model and the summary, and no client's data."""

import datetime
from dataclasses import replace
from typing import Any

from fedsketch.federation.replica import Replica
from fedsketch.privacy.stages import AFTER, BEFORE, HELD_OUT
from fedsketch.problem.description import Description
from fedsketch.problem.task import Task
from fedsketch.reports import summary
from fedsketch.reports.outline import Outline
from fedsketch.reports.page.facts import Facts, Stage

_STAGES = {
    "columns": "Counting each column's values",
    "quantiles": "Counting them more finely",
    "correlations": "Correlations between the columns",
    "mean": "The mean of the features",
    "second moment": "Correlations between the features",
    "calibration": "Calibrating the predictions",
    "evaluation": "Evaluating the model",
}


def _stages(replica: Replica) -> list[Stage]:
    """In the order in which they ran."""
    plan = replica.setup.plan
    shares = [each.share for each, stage in zip(replica.statistics, plan.stages, strict=True) if stage.when != HELD_OUT]
    whole = 1 if plan.rounds else sum(shares)

    def played(when: str) -> list[Stage]:
        return [
            Stage(
                _STAGES.get(stage.name, stage.name),
                1 if when == HELD_OUT else shares[index] / whole,
                plan.for_stage(index).epsilon(),
                when == HELD_OUT,
            )
            for index, stage in enumerate(plan.stages)
            if stage.when == when
        ]

    training = []
    if plan.rounds:
        alone = replace(plan, stages=(), held_out=0.0).epsilon()
        training = [Stage(f"Training, {plan.rounds:,} round{'s' * (plan.rounds > 1)}", 1 - sum(shares), alone)]
    return [*played(BEFORE), *training, *played(AFTER), *played(HELD_OUT)]


def _public(replica: Replica, task: Task, outline: Outline) -> list[str]:
    plan = replica.setup.plan
    is_declared = plan.protected.within_client and not any(stage.when == BEFORE for stage in plan.stages)
    return [
        f"The number of sites{', their names' * bool(outline.sites)}, and which of them were reachable",
        *[f"The number of {'people' if plan.protected.has_ids else 'records'} over all sites"] * is_declared,
        *["The server's test set"] * (task.test_data is not None),
        "The settings, and the model before training",
    ]


def facts_of(
    replica: Replica, task: Task, outline: Outline, stored: dict[str, Any], tested: dict[str, Any] | None
) -> Facts:
    """`stored` is the summary, and `tested` the evaluation on the test set, if there is one."""
    plan, about = replica.setup.plan, task.recipe.describe(replica.model) if task.recipe.describe else Description()
    held_out = task.test_data is None and any(stage.when == HELD_OUT for stage in plan.stages)
    return Facts(
        summary=stored,
        date=datetime.date.today().isoformat(),
        sites=plan.clients,
        site_names=outline.sites,
        sites_per_person=plan.sites_per_unit,
        statement=summary.statement(replica, task, outline),
        public=[*about.public, *_public(replica, task, outline)] if plan.noise else (),
        stages=_stages(replica) if plan.noise else (),
        evaluation=stored["held_out"] if held_out else tested,
        held_out=held_out,
        label=about.label,
        classes=about.classes,
        outcome=about.outcome,
        columns=about.columns,
        units=about.units,
        notes=about.notes,
        effect_unit="log odds" if about.classes else f"the units of {about.label}",
    )
