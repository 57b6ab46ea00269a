"""Users' ids of people, of any type, as the 64-bit ids that the round works with."""

import hashlib
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.problem.datasets import ClientDatasets


class People:
    """`ids` has a list, array, tensor or column for each client, under the same index or key as its data set."""

    def __init__(self, ids: Sequence[Any] | Mapping[str, Any], clients: ClientDatasets) -> None:
        by_key = not isinstance(clients.keys, range)
        fits = isinstance(ids, Sized) and len(ids) == len(clients) and isinstance(ids, Mapping) == by_key
        if not fits or (by_key and set(ids) != set(clients.keys)):
            shape = "a dict with the keys of client_datasets" if by_key else f"a list of {len(clients)} lists"
            raise FedsketchError(f"person_ids must be {shape}, with an id for each example of each client")
        self._ids: Any = ids
        self._clients = clients

    def ids(self, client: int) -> Tensor:
        key, size = self._clients.keys[client], self._clients.size(client)
        own = self._ids[key]
        if not isinstance(own, Sized) or isinstance(own, str) or len(own) != size:
            raise FedsketchError(f"client {key} has {size} examples, and person_ids must give an id for each")
        values: Any = own.tolist() if hasattr(own, "tolist") else own
        return torch.tensor([_hashed(value, key) for value in values], dtype=torch.int64)

    def count(self) -> int:
        return sum(len(self.ids(client).unique()) for client in range(len(self._clients)))


def _hashed(value: Any, client: object) -> int:
    """7, 7.0 and "7" are one person: to merge two people costs accuracy, and to split one would cost privacy."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | str) or not str(value).strip():
        raise FedsketchError(f"an example of client {client} has the id {value!r}: give each a whole number or a text")
    return int.from_bytes(hashlib.blake2b(str(value).strip().encode(), digest_size=8).digest(), signed=True)
