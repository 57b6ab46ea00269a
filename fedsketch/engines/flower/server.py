"""The server's half of the Flower app."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid

from fedsketch.config.preparation import prepare
from fedsketch.engines.driver import drive
from fedsketch.engines.flower.client import LEDGER_VARIABLE
from fedsketch.engines.flower.link import GridLink
from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings, parse

STOP_VARIABLE = "FEDSKETCH_STOP"  # names a file whose appearance stops the run: no signal reaches a ServerApp's thread


def server_settings(values: Mapping[str, Any]) -> Settings:
    settings = parse(values)
    if settings.ledger:
        raise FedsketchError("a ledger is a node's own, and the server has no say in it: name it in the node config")
    return settings


def serve(grid: Grid, context: Context) -> None:
    """Trains with the settings in the run config, where an empty string stands for the default."""
    settings = server_settings({key: value for key, value in context.run_config.items() if value != ""})
    if LEDGER_VARIABLE in os.environ:  # simulated nodes pay into it, so a resumed run must not leave it out
        settings = settings.model_copy(update={"ledger": Path(os.environ[LEDGER_VARIABLE])})
    job = prepare(settings, "flower")
    stop = os.environ.get(STOP_VARIABLE)
    drive(job, GridLink(grid, job.timeout), lambda: not (stop and Path(stop).exists()))
