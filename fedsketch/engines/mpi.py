"""Rank 0 serves, and rank r is node r - 1. With as many ranks as clients or fewer, rank 0 is the last node as well,
unless it has no client's files.

All messages go point to point: a collective may route through other ranks, which would show them
tables that have no noise yet. Waiting sleeps, because MPI's blocking calls spin.
"""

import hashlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from fedsketch.clipping.memory import SHARERS_VARIABLE
from fedsketch.config.nodes import NodeConfig
from fedsketch.config.preparation import Job, prepare
from fedsketch.engines.driver import drive
from fedsketch.engines.node import Node
from fedsketch.errors import FedsketchError
from fedsketch.federation.hub import Done, Link, wait_until
from fedsketch.settings import OWN_FILES, Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# MPI tags. A letter or its replies are messages and then an end. A long message's first parts have a tag of their own.
_MESSAGE, _END, _PLACE, _GOODBYE, _PART = range(5)
_LARGEST_PART = 2**30  # many MPI libraries count bytes in 31 bits


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise FedsketchError("no MPI library was found: install your system's, or pip install mpich") from None
    return MPI


def _send(world: "Intracomm", rank: int, letter: Iterable[bytes]) -> list[Any]:
    """Starts to send each message as it is made, and then the end. Returns the requests."""
    requests = []
    for message in letter:
        data = memoryview(message)
        while len(data) > _LARGEST_PART:
            requests.append(world.Isend(data[:_LARGEST_PART], rank, _PART))
            data = data[_LARGEST_PART:]
        requests.append(world.Isend(data, rank, _MESSAGE))
    return [*requests, world.Isend(b"", rank, _END)]


class _Inbox:
    """Takes each rank's messages in order, and never waits for one that has stalled half-way."""

    def __init__(self, world: "Intracomm") -> None:
        self._world = world
        self._arriving: dict[int, tuple[Any, int, bytearray]] = {}
        self._parts: dict[int, list[bytearray]] = {}

    def take(self, rank: int) -> tuple[int, bytes] | None:
        status = _mpi().Status()
        if rank not in self._arriving and self._world.Iprobe(rank, status=status):
            buffer = bytearray(status.Get_count())
            self._arriving[rank] = self._world.Irecv(buffer, rank, status.tag), status.tag, buffer
        if rank not in self._arriving or not self._arriving[rank][0].Test():
            return None
        _, tag, buffer = self._arriving.pop(rank)
        self._parts.setdefault(rank, []).append(buffer)
        return self.take(rank) if tag == _PART else (tag, b"".join(self._parts.pop(rank)))


class _Link(Link):
    def __init__(self, world: "Intracomm") -> None:
        self._world, self._inbox = world, _Inbox(world)
        self._sending: list[Any] = []
        self._ranks: list[int] = []
        self._own: Node | None = None
        self._own_letter: list[bytes] | None = None
        self.busy: set[int] = set()

    def deal(self, job: Job, settings: Settings, simulated: bool) -> None:
        size, clients = self._world.Get_size(), job.task.clients
        run = job.settings
        has_data = run.task not in OWN_FILES or run.data_dir is not None
        if not (count := min(clients, size if has_data else size - 1)):
            raise FedsketchError(f"task {run.task} needs --data-dir, or further ranks that have their own")
        self._ranks = [(node + 1) % size for node in range(count)]
        if 0 in self._ranks:
            # The other ranks then number the clients by their ledgers, and this one must do the same.
            task = None if settings.ledger and settings.client_column else job.task
            self._own = Node(
                NodeConfig(count - 1, count, settings, task, trusting=task is not None, simulated=simulated)
            )
        self._sending += [self._world.Isend(str(count).encode(), rank, _PLACE) for rank in self._ranks if rank]

    def nodes(self) -> list[int]:
        return self._ranks

    def send(self, node: int, letter: list[bytes]) -> None:
        if node == 0:
            self._own_letter = letter
            return
        self.busy.add(node)
        self._sending += _send(self._world, node, letter)

    def poll(self) -> Iterator[tuple[int, bytes | Done]]:
        self._sending = [request for request in self._sending if not request.Test()]
        if self._own and self._own_letter is not None:
            letter, self._own_letter = self._own_letter, None
            yield from ((0, reply) for reply in self._own.answer(letter))
            yield 0, Done()
        for rank in list(self.busy):
            while rank in self.busy and (arrived := self._inbox.take(rank)):
                if arrived[0] == _END:
                    self.busy.remove(rank)
                yield rank, Done() if arrived[0] == _END else arrived[1]

    def close(self, seconds: float) -> bool:
        """Sends every rank home. False if one is stuck."""
        self._own_letter = None
        self._sending += [self._world.Isend(b"", rank, _GOODBYE) for rank in range(1, self._world.Get_size())]
        return wait_until(lambda: not (list(self.poll()) or self.busy or self._sending), seconds)


def _share_machine(world: "Intracomm", device: str) -> int:
    """Gives this rank its share of the machine's cores and GPU memory, and returns its number on the machine."""
    machine = world.Split_type(_mpi().COMM_TYPE_SHARED)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // machine.Get_size())))
    if device != "cpu" and (gpus := torch.cuda.device_count()):
        os.environ.setdefault(SHARERS_VARIABLE, str(-(-machine.Get_size() // (1 if ":" in device else gpus))))
    return machine.Get_rank()


def _is_simulation(world: "Intracomm", settings: Settings) -> bool:
    """Whether no rank has a ledger, keys, or data other than rank 0's. Each rank hears that from all the others."""
    data = hashlib.sha256(os.fsencode(settings.data_dir)).digest() if settings.data_dir else bytes(32)
    own = bytes([settings.ledger is not None or settings.site is not None]) + data
    heard = bytearray(len(own) * world.Get_size())
    world.Allgather(own, heard)
    ranks = [heard[start : start + len(own)] for start in range(0, len(heard), len(own))]
    return all(not rank[0] and rank[1:] in (ranks[0][1:], bytes(32)) for rank in ranks)


def _serve(world: "Intracomm", settings: Settings, simulated: bool) -> BaseException | None:
    """A refusal or a Ctrl-C is returned once the other ranks are home, so that it is one line."""
    link, ending, timeout = _Link(world), None, settings.timeout
    try:
        job = prepare(settings, "mpi")
        timeout = job.timeout
        link.deal(job, settings, simulated)
        drive(job, link)
    except (FedsketchError, KeyboardInterrupt) as error:
        ending = error
    if not link.close(timeout):
        print(f"fedsketch: rank {min(link.busy, default=1)} does not answer, so the job is aborted", file=sys.stderr)
        if ending:
            _abort(world, ending)
        _abort_with(world, 0)
    return ending


def _train(world: "Intracomm", settings: Settings, local_rank: int, simulated: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 ends the run, when the round is done
        signal.signal(number, signal.SIG_IGN)
    inbox, arrived = _Inbox(world), list[tuple[int, bytes]]()

    def has_arrived() -> bool:
        arrived.extend(filter(None, [inbox.take(0)]))
        return bool(arrived)

    def receive() -> tuple[int, bytes]:
        wait_until(has_arrived)
        return arrived.pop()

    tag, data = receive()
    if tag == _GOODBYE:
        return
    if (count := int(data)) > world.Get_size():  # more nodes would each seem to know less of the noise
        raise FedsketchError(f"rank 0 deals the clients to {count} nodes, but there are {world.Get_size()} ranks")
    trusting = settings.ledger is None
    node = Node(NodeConfig(world.Get_rank() - 1, count, settings, None, local_rank, trusting, simulated))
    letter: list[bytes] = []
    for tag, data in iter(receive, (_GOODBYE, b"")):
        if tag == _MESSAGE:
            letter.append(data)
            continue
        requests = _send(world, 0, node.answer(letter))
        wait_until(lambda: _mpi().Request.Testall(requests))  # noqa: B023
        letter = []


def _abort(world: "Intracomm", error: BaseException) -> NoReturn:
    """Without Abort the other ranks would wait for ever."""
    if not isinstance(error, FedsketchError | KeyboardInterrupt):
        traceback.print_exception(error)
    print(
        f"fedsketch: error on rank {world.Get_rank()}: {str(error) or type(error).__name__}",
        file=sys.stderr,
        flush=True,
    )
    _abort_with(world, 2 if isinstance(error, FedsketchError) else 1)


def _abort_with(world: "Intracomm", code: int) -> NoReturn:
    time.sleep(0.2)  # the launcher drops output that it has not forwarded yet
    world.Abort(code)


def run(settings: Settings) -> None:
    world, ending = _mpi().COMM_WORLD, None
    try:
        local_rank, simulated = _share_machine(world, settings.device), _is_simulation(world, settings)
        if world.Get_rank() == 0:
            ending = _serve(world, settings, simulated)
        else:
            _train(world, settings, local_rank, simulated)
        wait_until(world.Ibarrier().Test)
    except BaseException as error:
        if world.Get_size() == 1:
            raise
        _abort(world, error)
    if ending:
        raise ending
