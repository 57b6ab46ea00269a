"""Keeps a client that fails again and again from sinking every sum that needs its whole cohort."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class Bench:
    """From its second failure on a client sits out, for twice as many sums each time, if a quorum remains."""

    def __init__(self, quorum: int) -> None:
        self._quorum, self._failures, self._sums_out = quorum, Counter[int](), Counter[int]()

    def next_cohort(self, present: Mapping[int, T]) -> dict[int, T]:
        out = [client for client, _ in self._sums_out.most_common() if client in present]
        out = out[: max(0, len(present) - self._quorum)]
        self._sums_out -= Counter(list(self._sums_out))
        return {client: key for client, key in present.items() if client not in out}

    def note_failures(self, clients: Iterable[int]) -> None:
        for client in clients:
            self._failures[client] += 1
            if self._failures[client] > 1:
                self._sums_out[client] = 2 ** self._failures[client]
                text = "client %d has missed %d sums, and sits out the next %d if there is a quorum without it"
                logging.getLogger(__name__).warning(text, client, self._failures[client], self._sums_out[client])
