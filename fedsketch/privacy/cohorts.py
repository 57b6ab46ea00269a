"""Cohorts that anyone can work out from the seed, for runs in which the server must not be trusted to hide them.

They amplify nothing. But they are fixed before the run, so the most turns that any client takes is known, and each
client can check for itself that it is a member.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedsketch.privacy.randomness import Source


@functools.lru_cache(maxsize=2)
def members(seed: int, clients: int, rate: float, round: int) -> list[int]:
    return Source(repr(("cohort", seed, round))).poisson_sample(clients, rate).tolist()


@dataclass(frozen=True)
class Schedule:
    most_turns: list[int]  # of any client, after each number of rounds from 0
    largest: int  # cohort


@functools.lru_cache(maxsize=2)
def in_turns(clients: int, cycle: int, rounds: int) -> Schedule:
    return Schedule([-(-done // cycle) for done in range(rounds + 1)], -(-clients // cycle))


@functools.lru_cache(maxsize=2)
def schedule(seed: int, clients: int, rate: float, rounds: int) -> Schedule:
    turns, most, largest = np.zeros(clients, np.int64), [0], 0
    for round in range(rounds):
        cohort = members(seed, clients, rate, round)
        turns[cohort] += 1
        most.append(int(turns[cohort].max(initial=most[-1])))
        largest = max(largest, len(cohort))
    return Schedule(most, largest)


def held_by_colluders(cohorts: Iterable[Sequence[int]], nodes: int, colluders: int) -> dict[int, int]:
    """For each size of cohort, the most members that `colluders` nodes hold. Client c is on node c mod `nodes`.

    A node knows its own clients' data, so the client that is to be protected is on a node that does not collude.
    """
    most: dict[int, int] = {}
    for cohort in cohorts:
        _, held = np.unique(np.asarray(cohort, np.int64) % nodes, return_counts=True)
        most[len(cohort)] = max(most.get(len(cohort), 0), int(np.sort(held)[1:][-colluders:].sum()))
    return most
