"""How the server brings a node up to date, and what that costs one client.

The cost is published, so it follows from public numbers alone: who was really sampled, and when, may be a secret.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from fedsketch.federation import wire
from fedsketch.federation.held import HeldReplica
from fedsketch.federation.replica import Replica


class Broadcasts:
    """A node gets every broadcast in turn."""

    spares_idle_nodes = False  # whether a node is left as it is in a round that none of its clients joins

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._updates: deque[bytes] = deque()  # the latest, as long as they are smaller than the model

    def keep(self, update: bytes) -> None:
        """Called with each, once the server's replica has applied it."""
        self._updates.append(update)
        room = sum(x.nbytes for x in self._replica.export().values())
        while len(self._updates) > 1 and sum(map(len, self._updates)) > room:
            self._updates.popleft()

    def since(self, version: int) -> list[bytes] | None:
        """None if a start is the shorter way to catch up."""
        missed = self._replica.version - version
        return list(self._updates)[len(self._updates) - missed :] if missed <= len(self._updates) else None

    def mean_download(self, rounds: Sequence[int], update: int) -> float:
        """The bytes for a member of one of these rounds, whose broadcasts have `update` bytes."""
        return self._replica.weights.nbytes if self._replica.setup.plan.cohorts.partial else update


class ChangedTables(Broadcasts):
    """A node gets the tables that have changed since it was last called."""

    spares_idle_nodes = True
    _replica: HeldReplica

    def __init__(self, replica: HeldReplica, introduction: int) -> None:
        """A start has `introduction` bytes before there is any table."""
        super().__init__(replica)
        self._introduction = introduction
        self._changed = dict.fromkeys(replica.tables.rounded, replica.version)  # the version that each is from
        self._staged, self._results = replica.version, len(replica.results)  # as of the latest stage, or of a resume

    def keep(self, update: bytes) -> None:
        replica, tables = self._replica, self._replica.tables
        if len(replica.results) > self._results:
            self._staged, self._results, self._updates = replica.version, len(replica.results), deque([update])
        else:
            self._updates.clear()
            self._changed |= dict.fromkeys(tables.open, replica.version)
            self._changed = {number: self._changed[number] for number in tables.rounded}

    def since(self, version: int) -> list[bytes] | None:
        if not self._staged <= version < self._replica.version:
            return super().since(version)
        numbers = [number for number, changed in self._changed.items() if changed > version]
        return [self._replica.catch_up(version, numbers).encode()]

    def mean_download(self, rounds: Sequence[int], update: int) -> float:
        """Where all clients take part, that is the update after the round, as with any other method."""
        each = self._expected if self._replica.setup.plan.cohorts.partial else self._open_tables
        return sum(map(each, rounds)) / len(rounds)

    def _open_tables(self, round: int) -> float:
        """The bytes of an update with the tables that this round has changed."""
        holding, tables = self._replica.holding, self._replica.tables
        return wire.size_of(tables.example()) + (holding.current(round) - holding.first_open(round)) * tables.bytes_each

    def _expected(self, round: int) -> float:
        """What a member fetches before this round, on average over the law by which cohorts are drawn.

        It lacks a closed table unless it has been in a round since that table last changed.
        """
        if round == 0:
            return self._introduction
        holding, tables, cohorts = self._replica.holding, self._replica.tables, self._replica.setup.plan.cohorts
        closed = holding.first_open(round - 1)
        newest = np.arange(min(closed, tables.bytes_of_weights // tables.bytes_each + 1))  # from there on, the weights
        further = np.minimum(tables.bytes_each, tables.bytes_of_weights - newest * tables.bytes_each)
        lacks = cohorts.absence(round - 1 - holding.last_round(closed - 1) + newest * holding.rounds)
        is_new = cohorts.absence(np.array(round))
        return float(is_new * self._introduction + self._open_tables(round - 1) + lacks @ further)
