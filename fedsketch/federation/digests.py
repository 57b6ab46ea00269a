"""Tells a node's operator, in its log alone, when a client's data is not what the run read before.

A digest of private data is private, and so is whether it changed: neither may alter anything that the server sees.
"""

import contextlib
import logging
from collections.abc import Mapping

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedsketch.clipping.batches import Batch
from fedsketch.federation.notes import Notes
from fedsketch.problem.task import Task

_VARIES = "varies"  # noted for data that differs at every read, as with random augmentation
_PIECE = 1 << 30  # bytes. At 2 GiB the library panics, with an error that is no `Exception`


def _digest(batch: Batch) -> str:
    """GMAC under a fixed key, which is several times as fast as SHA-256. It tells of accidents, and not of forgery."""
    digest = Cipher(algorithms.AES(bytes(16)), modes.GCM(bytes(12))).encryptor()
    for x in [batch[name] for name in sorted(batch)] if isinstance(batch, Mapping) else batch:
        digest.authenticate_additional_data(f"{x.dtype}{tuple(x.shape)}".encode())
        if x.numel():
            for piece in x.detach().cpu().contiguous().view(-1).view(torch.uint8).split(_PIECE):
                digest.authenticate_additional_data(piece.numpy().data)
    digest.finalize()
    return digest.tag.hex()


class DataDigests:
    """It digests a client's data when this process first reads it, so it makes no pass of its own over a population."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._notes = Notes("digests")
        self._seen: set[int] = set()
        self._new: dict[int, str] = {}  # those that are not yet compared

    def read(self, client: int) -> Batch:
        """The task's `client_data`."""
        batch = self._task.client_data(client)
        if client not in self._seen:
            self._seen.add(client)
            with contextlib.suppress(Exception):  # what has no digest, such as a sparse tensor, may still train
                self._new[client] = _digest(batch)
        return batch

    def compare(self, run: str) -> None:
        """Warns of the clients read since the last call whose data has changed, and notes their new digests."""
        if not (run and self._new):
            return
        new, self._new = self._new, {}
        before = self._notes.read(run, new)
        new = {client: digest for client, digest in new.items() if before.get(client) not in (digest, _VARIES)}
        new |= {client: _VARIES for client in new if client in before and not self._repeats(client, new[client])}
        self._notes.write(run, new)
        if changed := [client for client in new if client in before and new[client] != _VARIES]:
            logging.getLogger(__name__).warning(
                "the data of %d client(s) has changed since this run last read it, first of client %d. The run goes on "
                "with the data as it is now",
                len(changed),
                changed[0],
            )

    def forget(self, run: str) -> None:
        self._notes.forget(run)

    def _repeats(self, client: int, digest: str) -> bool:
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            return _digest(self._task.client_data(client)) == digest
        return False
