"""`fedsketch describe`: the stages that learn a table's columns, with the whole budget and no training."""

from fedsketch.commands import run
from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings


def main(settings: Settings) -> None:
    if settings.task != "csv" and "task" in settings.model_fields_set:
        raise FedsketchError(f"describe is for tables, and so takes no task {settings.task}")
    if settings.rounds or settings.holdout or settings.model not in (None, "additive"):
        raise FedsketchError("describe trains nothing: leave out rounds, holdout and model")
    run.main(settings.model_copy(update={"task": "csv", "model": "additive", "rounds": 0}))
