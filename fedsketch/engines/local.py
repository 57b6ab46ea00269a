"""The server and all clients in one process. Messages are still encoded, so their sizes are real."""

from fedsketch.engines.driver import drive, prepare
from fedsketch.protocol.client import Clients
from fedsketch.protocol.settings import Settings


def run(settings: Settings) -> None:
    job = prepare(settings, "local")
    drive(job, Clients(job.server.setup, job.task, range(job.task.clients), job.server.replica.device).handle)
