"""A run as far as its first round, for commands that look at it and write nothing."""

from fedsketch.config.preparation import Job, prepare
from fedsketch.errors import FedsketchError
from fedsketch.federation.runs import Run
from fedsketch.problem.task import Task
from fedsketch.settings import Settings


def dry_run(settings: Settings, task: Task | None = None) -> Job:
    """Refuses what `fedsketch run` would, but for a folder that is in use."""
    if settings.resume:
        raise FedsketchError("--resume is for fedsketch run: name a run's settings with --config RUN/settings.toml")
    job = prepare(settings.model_copy(update={"out": None}), settings.engine or "local", task)
    job.server.run = Run(id="")  # so that no node keeps notes for it
    return job
