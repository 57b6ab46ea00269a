"""Which clients take part in a round.

Only a secret sample amplifies privacy. The other cohorts are fixed before the run, so the most turns that any client
takes is known, and each client can check for itself that it is a member.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedsketch.privacy.randomness import Source


@dataclass(frozen=True)
class Cohorts:
    """Every client takes part in every round. Subclasses choose fewer."""

    clients: int
    rounds: int

    partial = False  # whether a round leaves clients out, who then keep no state
    secret = False  # whether only the server knows the members

    def members(self, round: int) -> Sequence[int]:
        """The round's clients, ascending."""
        return range(self.clients)

    def most_turns(self, rounds: int) -> int:
        """The most of the first `rounds` rounds that any one client may have joined."""
        return rounds

    @property
    def largest(self) -> int:
        """The size of the largest cohort."""
        return self.clients

    @property
    def period(self) -> int:
        """The number of rounds after which the cohorts repeat, or the run ends."""
        return 1

    def known_to(self, sent: Sequence[int] | None, round: int) -> Sequence[int]:
        """Client: the members as far as it may know them. Of a public cohort, the server's word is not taken."""
        return self.members(round)

    def absence(self, rounds: np.ndarray) -> np.ndarray:
        """The chance that a member was in none of so many rounds before its own. It reads no draw, so it is public."""
        return rounds == 0


@dataclass(frozen=True)
class Turns(Cohorts):
    """Each client joins one round in `cycle`."""

    cycle: int
    partial = True

    def members(self, round: int) -> Sequence[int]:
        return range(round % self.cycle, self.clients, self.cycle)

    def most_turns(self, rounds: int) -> int:
        return -(-rounds // self.cycle)

    @property
    def largest(self) -> int:
        return -(-self.clients // self.cycle)

    @property
    def period(self) -> int:
        return min(self.cycle, self.rounds)

    def absence(self, rounds: np.ndarray) -> np.ndarray:
        return rounds < self.cycle


@dataclass(frozen=True)
class PublicSample(Cohorts):
    """A Poisson sample that anyone can work out from the seed, for a server that is not trusted to hide it."""

    rate: float
    seed: int
    partial = True

    def members(self, round: int) -> Sequence[int]:
        return _drawn(self, round)

    def most_turns(self, rounds: int) -> int:
        return _schedule(self)[0][rounds]

    @property
    def largest(self) -> int:
        return _schedule(self)[1]

    @property
    def period(self) -> int:
        return self.rounds

    def absence(self, rounds: np.ndarray) -> np.ndarray:
        return (1 - self.rate) ** rounds


@functools.lru_cache(maxsize=2)
def _drawn(cohorts: PublicSample, round: int) -> list[int]:
    return Source(repr(("cohort", cohorts.seed, round))).poisson_sample(cohorts.clients, cohorts.rate).tolist()


@functools.lru_cache(maxsize=2)
def _schedule(cohorts: PublicSample) -> tuple[list[int], int]:
    """The most turns of any client after each number of rounds from 0, and the size of the largest cohort."""
    turns, most, largest = np.zeros(cohorts.clients, np.int64), [0], 0
    for round in range(cohorts.rounds):
        cohort = _drawn(cohorts, round)
        turns[cohort] += 1
        most.append(int(turns[cohort].max(initial=most[-1])))
        largest = max(largest, len(cohort))
    return most, largest


@dataclass(frozen=True)
class SecretSample(Cohorts):
    """A Poisson sample that a trusted server draws. It is new at every call, so a round must draw it only once."""

    rate: float
    source: Callable[..., Source] = field(compare=False)
    partial = secret = True

    def members(self, round: int) -> Sequence[int]:
        return self.source("cohort", round).poisson_sample(self.clients, self.rate).tolist()

    def known_to(self, sent: Sequence[int] | None, round: int) -> Sequence[int]:
        return sorted(set(sent or ()))

    def absence(self, rounds: np.ndarray) -> np.ndarray:
        return (1 - self.rate) ** rounds


@functools.lru_cache(maxsize=4)
def held_by_colluders(cohorts: Cohorts, nodes: int, colluders: int) -> dict[int, int]:
    """For each size of cohort, the most members that `colluders` nodes hold. Client c is on node c mod `nodes`.

    A node knows its own clients' data, so the client that is to be protected is on a node that does not collude.
    """
    most: dict[int, int] = {}
    for cohort in map(cohorts.members, range(cohorts.period)):
        _, held = np.unique(np.asarray(cohort, np.int64) % nodes, return_counts=True)
        most[len(cohort)] = max(most.get(len(cohort), 0), int(np.sort(held)[1:][-colluders:].sum()))
    return most
