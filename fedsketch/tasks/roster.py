"""Which clients this process holds, and their examples."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import Tensor

from fedsketch.clipping.batches import Batch, size_of
from fedsketch.errors import FedsketchError
from fedsketch.tasks.folders import name_of
from fedsketch.tasks.limits import most_bytes
from fedsketch.tasks.request import Request

Source = TypeVar("Source")


class Roster(Generic[Source]):
    """Numbers the clients that `find` sees in the data folder by name, and reads them.

    All are read at the start, so that a bad file cannot end a run halfway. As many as fit in memory are kept until they
    are first asked for.

    Whether a client has examples changes nothing here: a node whose folder holds nothing is one client with none.
    """

    def __init__(
        self,
        request: Request,
        find: Callable[[Path], Mapping[str, Source]],
        read: Callable[[Source], Batch],
        nothing: Source,
        counted: bool = True,
    ) -> None:
        """`nothing` is the source of a client without examples. Units are `counted` unless a private stage does that.

        With a person column, `read` gives the rows' ids as its last tensor.
        """
        settings, self._read_all = request.settings, read
        self._ids: dict[int, Tensor] | None = {} if settings.person_column else None
        counts = (
            counted and settings.unit != "client" and not (settings.examples or request.node)
        )  # for the server's sample rate
        if settings.data_dir is None and (request.node or counts or not settings.clients):
            raise FedsketchError(
                f"task {settings.task} needs --data-dir; only a server can do without, given --clients and --examples"
            )
        whole: Any = settings.data_dir
        found = [(request.site, whole)] if request.site else sorted(find(whole).items()) if whole else []
        if settings.data_dir and not found:
            if request.node is None:
                raise FedsketchError(f"{settings.data_dir} holds no client's data")
            warnings.warn(f"{settings.data_dir} holds no data, and takes part as a client with none", stacklevel=1)
            found = [(name_of(settings.data_dir), nothing)]
        self.clients = settings.clients or len(found)
        numbers = range(len(found))
        if settings.data_dir and (len(found) != self.clients or not request.may_hold_all):
            if request.node is None:
                raise FedsketchError(f"clients is {self.clients}, but {settings.data_dir} holds {len(found)}")
            numbers = range(request.node[0], self.clients, request.node[1])
            if len(found) != len(numbers):
                raise FedsketchError(
                    f"{settings.data_dir} holds {len(found)} clients, but must hold this node's {len(numbers)}, "
                    f"or all {self.clients} if its own settings give that number as clients"
                )
        self._held = dict(zip(numbers, found, strict=True))
        self._ready: dict[int, Batch] = {}
        examples = self._read_ahead()
        self.examples = examples if counts else settings.examples or 0
        if counts and self.examples == 0:
            raise FedsketchError(f"{settings.data_dir} holds no examples")

    def _read_ahead(self) -> int:
        """Returns the number of examples, or of people if they have ids."""
        examples, room = 0, most_bytes()
        for client in self._held:
            batch = self._read(client)
            examples += size_of(batch) if self._ids is None else len(self._ids[client].unique())
            room -= sum(x.nbytes for x in (batch.values() if isinstance(batch, Mapping) else batch))
            if room >= 0:
                self._ready[client] = batch
        return examples

    def _read(self, client: int) -> Batch:
        batch = self._read_all(self._entry(client)[1])
        if self._ids is None:
            return batch
        self._ids[client] = batch[-1]
        return tuple(batch)[:-1]

    def name(self, client: int) -> str:
        return self._entry(client)[0]

    def data(self, client: int) -> Batch:
        return self._ready.pop(client) if client in self._ready else self._read(client)

    def fields(self) -> dict[str, Any]:
        """The part of a Task that concerns its clients."""
        return {
            "clients": self.clients,
            "train_size": self.examples,
            "client_data": self.data,
            "client_name": self.name,
            "has_fixed_rows": True,
            "person_ids": None if self._ids is None else self._ids.__getitem__,
        }

    def _entry(self, client: int) -> tuple[str, Source]:
        if client not in self._held:
            raise FedsketchError(f"the data of client {client} is not here: give --data-dir")
        return self._held[client]
