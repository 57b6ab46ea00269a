"""The server and all clients in one process. Messages are still encoded, so their sizes are real."""

from collections.abc import Iterable, Iterator

from fedsketch.engines.driver import drive
from fedsketch.engines.hub import Done
from fedsketch.engines.preparation import Job, prepare
from fedsketch.protocol.client import Clients
from fedsketch.protocol.settings import Settings
from fedsketch.protocol.task import Task


class LocalLink:
    """Each reply is summed before the next is made. An error is not carried anywhere: it ends the run."""

    def __init__(self, nodes: Iterable[Clients]) -> None:
        self.clients = list(nodes)
        self._letters: dict[int, list[bytes]] = {}

    def nodes(self) -> range:
        return range(len(self.clients))

    def send(self, node: int, letter: list[bytes]) -> None:
        self._letters[node] = letter

    def poll(self) -> Iterator[tuple[int, bytes | Done]]:
        for node in list(self._letters):
            for data in self._letters.pop(node):
                yield from ((node, reply) for reply in self.clients[node].handle(data))
            yield node, Done()


def link_for(job: Job) -> LocalLink:
    setup, device = job.server.setup, job.server.replica.device
    return LocalLink(
        [Clients(setup, job.task, range(job.task.clients), device, setup.settings.ledger, runs_the_server=True)]
    )


def run(settings: Settings, task: Task | None = None) -> Job:
    job = prepare(settings, "local", task)
    drive(job, link_for(job))
    return job
