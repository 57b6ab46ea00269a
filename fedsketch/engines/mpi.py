"""Rank 0 serves. Clients are dealt to ranks 1, 2, ... and then 0, so it holds none if there are enough.

All traffic is point to point: a collective may route through other ranks, which would show them
tables that have no noise yet. Waiting sleeps, because MPI's blocking calls spin.
"""

import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from fedsketch.engines.driver import drive, prepare
from fedsketch.errors import FedsketchError
from fedsketch.protocol.client import Clients
from fedsketch.protocol.replica import pick_device
from fedsketch.protocol.settings import Settings
from fedsketch.protocol.setup import Setup
from fedsketch.tasks import load_task

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 0.02


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise FedsketchError("no MPI library was found: install one, or fedsketch[mpi]") from None
    return MPI


def _wait(ready: Callable[[], object]) -> None:
    """Naps for a twentieth of the time waited so far, so a long wait costs no CPU and a short one no delay."""
    began = time.monotonic()
    while not ready():
        time.sleep(min(max(_SHORTEST_NAP, (time.monotonic() - began) / 20), _LONGEST_NAP))


def _finish(requests: list[Any]) -> None:
    _wait(lambda: _mpi().Request.Testall(requests))


def _receive(world: "Intracomm", source: int) -> bytes:
    status = _mpi().Status()
    _wait(lambda: world.Iprobe(source, status=status))
    buffer = bytearray(status.Get_count())
    _finish([world.Irecv(buffer, status.source)])
    return bytes(buffer)


def _clients_of(rank: int, ranks: int, clients: int) -> range:
    return range((rank - 1) % ranks, clients, ranks)


def _share_machine(world: "Intracomm") -> int:
    """Gives this rank its share of the machine's cores, and returns its number on the machine."""
    machine = world.Split_type(_mpi().COMM_TYPE_SHARED)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // machine.Get_size())))
    return machine.Get_rank()


def _send_all(world: "Intracomm", message: bytes, clients: int) -> None:
    _finish([world.Isend(message, rank) for rank in range(1, min(world.Get_size(), clients + 1))])


def _serve(world: "Intracomm", settings: Settings) -> FedsketchError | None:
    """A refusal before the start is returned, and the other ranks are sent home, so that it is one line."""
    try:
        job, ranks = prepare(settings, "mpi"), world.Get_size()
    except FedsketchError as refusal:
        _send_all(world, b"", settings.clients)
        return refusal
    held = _clients_of(0, ranks, settings.clients)
    own = Clients(job.server.setup, job.task, held, job.server.replica.device) if held else None

    def exchange(message: bytes) -> list[bytes]:
        _send_all(world, message, settings.clients)
        uploads = own.handle(message) if own else []
        while job.server.expects_uploads and len(uploads) < settings.clients:
            uploads.append(_receive(world, _mpi().ANY_SOURCE))
        return uploads

    drive(job, exchange)
    return None


def _train(world: "Intracomm", held: range, local_rank: int) -> None:
    message = _receive(world, 0)
    if not message:
        return
    setup = Setup.from_start(message)
    clients = Clients(setup, load_task(setup.settings), held, pick_device(setup.settings.device, local_rank))
    while uploads := clients.handle(message):
        _finish([world.Isend(upload, 0) for upload in uploads])
        message = _receive(world, 0)


def _abort(world: "Intracomm", error: BaseException) -> NoReturn:
    """Without Abort the other ranks would wait for ever."""
    if not isinstance(error, FedsketchError | KeyboardInterrupt):
        traceback.print_exception(error)
    print(
        f"fedsketch: error on rank {world.Get_rank()}: {str(error) or type(error).__name__}",
        file=sys.stderr,
        flush=True,
    )
    time.sleep(0.2)  # the launcher drops output that it has not forwarded yet
    world.Abort(2 if isinstance(error, FedsketchError) else 1)


def run(settings: Settings) -> None:
    world, settings = _mpi().COMM_WORLD, settings.model_copy(update={"clients": settings.clients or 8})
    rank, ranks, refusal = world.Get_rank(), world.Get_size(), None
    try:
        local_rank = _share_machine(world)
        if rank == 0:
            refusal = _serve(world, settings)
        elif held := _clients_of(rank, ranks, settings.clients):
            _train(world, held, local_rank)
        _finish([world.Ibarrier()])
    except BaseException as error:
        if ranks == 1:
            raise
        _abort(world, error)
    if refusal:
        raise refusal
