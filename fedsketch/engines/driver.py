"""The server's loop, which every engine runs. An engine supplies only the exchange."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from fedsketch.errors import FedsketchError
from fedsketch.protocol.replica import pick_device
from fedsketch.protocol.server import Server
from fedsketch.protocol.settings import Settings
from fedsketch.protocol.setup import Setup, make_plan
from fedsketch.protocol.task import Task
from fedsketch.reports import folder
from fedsketch.tasks import load_task, resolve, with_learning_rate

Exchange = Callable[[bytes], list[bytes]]  # sends one message to all clients, and returns their uploads


@dataclass(frozen=True)
class Job:
    task: Task
    server: Server


def prepare(settings: Settings, engine: str) -> Job:
    """Everything that can be refused is refused here, before anything is written or sent."""
    folder.require_free(settings.out)
    if settings.compressibility and engine != "local":
        raise FedsketchError("compressibility reads every client's examples, so it needs the local engine")
    device = pick_device(settings.device)
    task = load_task(settings)
    settings = resolve(settings.model_copy(update={"engine": engine, "clients": task.clients, "model": task.model}), task.train_size)
    plan = make_plan(settings, task.train_size)
    return Job(task, Server(Setup(with_learning_rate(settings, plan), plan), task, device))


def drive(job: Job, exchange: Exchange) -> None:
    from fedsketch.reports.report import Report  # clients do without TensorBoard

    server = job.server
    with contextlib.closing(Report(server, job.task)) as report:
        message = server.start()
        for round in range(server.setup.plan.rounds):
            upload, download, seconds = 0.0, 0, {"clients": 0.0, "server": 0.0}
            while server.replica.round == round:  # a round may take two exchanges
                began = time.perf_counter()
                uploads = exchange(message)
                received = time.perf_counter()
                message = server.step(uploads)
                seconds["clients"] += received - began
                seconds["server"] += time.perf_counter() - received
                upload += sum(map(len, uploads)) / len(uploads)
                download += len(message)
            report.round_done(upload, download, seconds)
    report.finish()
    exchange(message)  # the clients get the final model too
