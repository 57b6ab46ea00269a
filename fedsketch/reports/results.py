"""Stores a finished run, on the server or at a site: its model, its page and its summary."""

from pathlib import Path
from typing import Any

from fedsketch.federation.replica import Replica
from fedsketch.problem.task import Task
from fedsketch.reports import folder, summary
from fedsketch.reports.outline import Outline


def store(
    out: Path, replica: Replica, task: Task, outline: Outline, metrics: dict[str, float], totals: dict[str, Any]
) -> dict[str, Any]:
    """Returns the summary."""
    stored = summary.summarise(replica, task, outline, metrics, totals)
    folder.save(out, replica.model, stored)
    return stored
