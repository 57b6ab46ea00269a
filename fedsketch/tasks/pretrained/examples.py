"""Texts or pictures that have been read, and that become tensors only when their client trains.

Each is turned into tensors alone, so they depend on no other example, bit for bit.
"""

import functools
import hashlib
import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fedsketch.clipping.batches import Batch, tensors_of
from fedsketch.privacy.stages import row_ids
from fedsketch.tasks.roster import Roster

Tensors = tuple[Tensor, ...]
_LOG = logging.getLogger(__name__)


class Examples:
    """A loader reads *places*, which stand for items, followed by any labels.

    `convert` gives an item's tensors as a batch of one, in the form of `like`. `content` gives its bytes.
    """

    def __init__(self, convert: Callable[[Any], Tensors], like: Tensors, content: Callable[[Any], bytes]) -> None:
        self._convert, self._like, self._content = convert, like, content
        self.bytes_each = sum(x.nbytes for x in like)
        self._places: dict[Hashable, int] = {}
        self._items: list[Any] = []
        self._digests: list[int] = []

    def places(self, items: Iterable[Hashable]) -> Tensor:
        return torch.tensor(list(map(self._place, items)), dtype=torch.int64)

    def _place(self, item: Hashable) -> int:
        if item not in self._places:
            digest = hashlib.blake2b(self._content(item), digest_size=8).digest()
            self._places[item] = len(self._items)
            self._items.append(item)
            self._digests.append(int.from_bytes(digest, signed=True))
        return self._places[item]

    def converted(self, items: Sequence[Any], private: bool = False) -> Tensors:
        """A `private` item that fails, or whose tensors are not finite, gives zeros. Only this process's log tells."""
        tensors, failure = tuple(x.new_zeros(len(items), *x.shape[1:]) for x in self._like), None
        for row, item in enumerate(tqdm(items, "Preparing examples", leave=False, disable=None, delay=2)):
            try:
                for whole, x in zip(tensors, self._convert(item), strict=True):
                    whole[row] = 0 if private and not x.isfinite().all() else x[0]
            except Exception as error:
                if not private:
                    raise
                failure = error
        if failure is not None:
            _LOG.error("some examples are read as blank, as the model fails on them", exc_info=failure)
        return tensors

    def batch(self, read: Batch, private: bool = False) -> Tensors:
        places, *labels = tensors_of(read)
        return *self.converted([self._items[place] for place in places.tolist()], private), *labels

    def of_clients(self, roster: Roster) -> tuple[dict[str, Any], Callable[[int], Tensor]]:
        """The part of a Task that concerns its clients, and the ids of a client's rows.

        An id comes from the item's bytes. Its features would round otherwise on another device, and it could then
        change its side of the hold-out.
        """
        read = functools.cache(roster.data)

        def ids(client: int) -> Tensor:
            places, *labels = tensors_of(read(client))
            digests = torch.tensor([self._digests[place] for place in places.tolist()], dtype=torch.int64)
            return row_ids((digests, *labels))

        own = {"client_data": lambda client: self.batch(read(client), private=True), "has_fixed_rows": False}
        return roster.fields() | own, ids
