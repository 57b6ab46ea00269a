"""Stores a finished run, on the server or at a site: its model, its page and its summary."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from fedsketch.federation.checkpoints import write_whole
from fedsketch.federation.replica import Replica
from fedsketch.problem.evaluation.public import completed, on_test_set
from fedsketch.problem.task import Task
from fedsketch.reports import folder, page, summary, tables_file
from fedsketch.reports.outline import Outline
from fedsketch.reports.page.gathering import facts_of

_LOG = logging.getLogger(__name__)


class Stored(NamedTuple):
    summary: dict[str, Any]
    metrics: dict[str, float]
    facts: page.Facts | None  # what the page shows, if there is one


def _save_page(
    out: Path, replica: Replica, task: Task, outline: Outline, stored: dict[str, Any], tested: dict[str, Any] | None
) -> page.Facts | None:
    """A run is whole without its page, so a failure here is only a warning."""
    try:
        facts = facts_of(replica, task, outline, stored, tested)
        html = page.render(facts) if replica.setup.plan.rounds else page.render_description(facts)
        write_whole(out / folder.PAGE, html.encode())
    except Exception as error:
        _LOG.warning("the model is stored, but %s could not be made: %r", folder.PAGE, error)
        return None
    return facts


def _export(out: Path, replica: Replica, task: Task) -> None:
    """This too is only a warning, since the run's own file has all that was trained."""
    if export := task.recipe.export:
        try:
            folder.save_pretrained(out, lambda path: export(replica.model, path))
        except Exception as error:
            _LOG.warning("the model is stored, but %s could not be made: %r", out / folder.PRETRAINED, error)


def store_model(out: Path, replica: Replica, task: Task) -> None:
    folder.save_model(out, replica.model, task.recipe.reloads_frozen)
    _export(out, replica, task)


def store(
    out: Path, replica: Replica, task: Task, outline: Outline, metrics: dict[str, float], totals: dict[str, Any]
) -> Stored:
    store_model(out, replica, task)
    tables_file.save(out, replica, outline, task.files)
    tested = on_test_set(task, replica.model)
    metrics = completed(metrics, tested, summary.held_out_scores(replica))
    stored = summary.summarise(replica, task, outline, metrics, totals)
    facts = _save_page(out, replica, task, outline, stored, tested)
    folder.save_summary(out, stored)
    return Stored(stored, metrics, facts)
