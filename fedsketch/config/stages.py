"""A run's stages besides its training: as the plan lists them, and as the statistics that they sum."""

import json

from fedsketch.errors import FedsketchError
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.stages import AFTER, BEFORE, HELD_OUT, Stage
from fedsketch.problem import outputs
from fedsketch.problem.evaluation import PERSON_BOUND, Evaluation, evaluation_for
from fedsketch.problem.evaluation.probing import MOST_SCORES, outputs_of
from fedsketch.problem.statistic import Statistic
from fedsketch.problem.task import Task
from fedsketch.settings import Settings


def _of_task(task: Task) -> list[tuple[str, Statistic]]:
    return [*((BEFORE, each) for each in task.recipe.before), *((AFTER, each) for each in task.recipe.after)]


def stages_of(settings: Settings, task: Task) -> tuple[tuple[Stage, ...], list[float]]:
    """The stages, with no noise sized yet, and each one's share of the budget. With no training they have all of it."""
    own = _of_task(task)
    whole = 1 if settings.rounds else sum(statistic.share for _, statistic in own)
    stages, shares = [Stage(each.name, when) for when, each in own], [each.share / whole for _, each in own]
    if settings.holdout:
        stages.append(Stage(Evaluation.name, HELD_OUT, outputs=json.dumps(outputs_of(task))))
        shares.append(1.0)
    return tuple(stages), shares


def evaluation_of(task: Task, predicts: int | tuple[str, ...], bound: float = 1) -> Evaluation:
    recipe = task.recipe
    if not isinstance(predicts, int):
        return evaluation_for(task.score, names=predicts, bound=bound)
    predict = recipe.in_label_units or outputs.predict
    return evaluation_for(task.score, classes=predicts, scale=recipe.label_scale, bound=bound, predict=predict)


def _outputs_in(stage: Stage, task: Task) -> int | tuple[str, ...]:
    """A server that could choose any could make a node run out of memory, or not, by the number of its rows."""
    named = json.loads(stage.outputs)
    named = named if isinstance(named, int) else tuple(named)
    is_modest = isinstance(named, int) or len(set(named)) == len(named) <= MOST_SCORES
    if not is_modest or task.recipe.outputs not in (None, named):
        raise FedsketchError("the plan's evaluation does not score what this task predicts")
    return named


def build_statistics(plan: Plan, task: Task) -> list[Statistic]:
    """One for each stage. The code is this process's own, and the plan must list just what its task has."""
    own, last = _of_task(task), [stage for stage in plan.stages[-1:] if stage.when == HELD_OUT]
    if [(when, each.name) for when, each in own] != [
        (x.when, x.name) for x in plan.stages[: len(plan.stages) - len(last)]
    ]:
        raise FedsketchError("the plan's stages are not those of this task: do all processes have the same release?")
    if any(stage.name != Evaluation.name for stage in last):
        raise FedsketchError("the plan's last stage is not the evaluation")
    if plan.protected.has_ids and not task.person_ids:
        raise FedsketchError("unit person needs an id for each example: give --person-column, or person_ids in Python")
    bound = PERSON_BOUND if plan.protected.has_ids else 1
    return [*(each for _, each in own), *(evaluation_of(task, _outputs_in(stage, task), bound) for stage in last)]
