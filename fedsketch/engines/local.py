"""The server and all clients in one process. Messages are still encoded, so their sizes are real."""

import contextlib
from collections.abc import Iterable, Iterator

from fedsketch.config.plugins import NO_OBJECTS, Objects
from fedsketch.config.preparation import Job, prepare
from fedsketch.engines.driver import drive
from fedsketch.errors import FedsketchError
from fedsketch.federation.clients import Clients
from fedsketch.federation.hub import Done, Link
from fedsketch.federation.worker import Operator
from fedsketch.privacy.redaction import Redacted
from fedsketch.problem.task import Task
from fedsketch.reports import folder
from fedsketch.reports.history import OnRound
from fedsketch.settings import Settings


class LocalLink(Link):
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
    setup, held, device = job.server.setup, range(job.task.clients), job.server.replica.device
    operator = Operator(job.sole_ledger, runs_the_server=True, is_the_server=True)
    return LocalLink([Clients(setup, job.task, held, device, operator)])


@contextlib.contextmanager
def _causes_restored() -> Iterator[None]:
    """Clients hide their errors from a server. Here the caller holds their data anyway, and needs the cause."""
    try:
        yield
    except Redacted as error:
        cause: BaseException | None = error
        while isinstance(cause, Redacted):
            cause = cause.__context__
        kind = "" if isinstance(cause, FedsketchError) else f"{type(cause).__name__}: "
        reason = " ".join(str(cause).split())
        raise FedsketchError(f"{str(error).removesuffix(Redacted.ENDING)}: {kind}{reason}") from cause


def run(
    settings: Settings,
    task: Task | None = None,
    objects: Objects = NO_OBJECTS,
    *,
    on_round: OnRound | None = None,
    quiet: bool = False,
) -> Job:
    with _causes_restored():
        job = prepare(settings, "local", task, objects)
        link = link_for(job)
        if quiet:
            link.clients[0].on_own_scores = lambda client, scores: None
        drive(job, link, on_round=on_round, quiet=quiet)
    if (job.out / folder.SUMMARY).exists():  # clients cannot tell that a run has ended before its last round
        for clients in link.clients:
            clients.forget_notes()
    return job
