"""Stores a finished run, on the server or at a site: its model, its summary and its page."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from fedsketch.federation.checkpoints import write_whole
from fedsketch.federation.replica import Replica
from fedsketch.problem.evaluation.public import completed, on_test_set
from fedsketch.problem.task import Task
from fedsketch.reports import folder, page, summary
from fedsketch.reports.outline import Outline
from fedsketch.reports.page.gathering import facts_of

_LOG = logging.getLogger(__name__)


class Stored(NamedTuple):
    summary: dict[str, Any]
    metrics: dict[str, float]
    facts: page.Facts | None  # what the page shows, if there is one


def store(
    out: Path, replica: Replica, task: Task, outline: Outline, metrics: dict[str, float], totals: dict[str, Any]
) -> Stored:
    """The page comes last, and a run is whole without it."""
    tested = on_test_set(task, replica.model)
    metrics = completed(metrics, tested, summary.held_out_scores(replica))
    stored = summary.summarise(replica, task, outline, metrics, totals)
    folder.save(out, replica.model, stored)
    try:
        facts = facts_of(replica, task, outline, stored, tested)
        html = page.render(facts) if replica.setup.plan.rounds else page.render_description(facts)
        write_whole(out / folder.PAGE, html.encode())
    except Exception as error:
        _LOG.warning("the model and the summary are stored, but %s could not be made: %r", folder.PAGE, error)
        return Stored(stored, metrics, None)
    return Stored(stored, metrics, facts)
