"""Plays the real server against real clients, with the canary or without, and scores what each observer sees."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsketch.commands.audit.canary import Aim, Canary, by_name, sends_whole_tables
from fedsketch.errors import FedsketchError
from fedsketch.federation import uploads, wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.controller import Controller
from fedsketch.federation.server import Server
from fedsketch.federation.tables import Operator, Tables
from fedsketch.methods.base import Tensors
from fedsketch.sketch.quantising import dequantise

ATTACKS = ("projection", "differences", "clip norm")
_WIDTH = 8  # of a strict pass, which holds the canary at most
Sight = tuple[Tensor, Tensor]  # a vector that an observer saw in a round, and the canary's direction in it


@dataclass(frozen=True)
class Observer:
    name: str
    claim: float
    gaussian: bool  # whether it sees the accounted mechanism's output itself, but for rounding


class _WatchedSteering(Controller):
    """Keeps the noisy sum, which the server hands to its steering."""

    def observe(self, total: Tensors, multiplier: float) -> dict[str, float]:
        self.total = total
        return super().observe(total, multiplier)


class _WatchedTables(Tables):
    """Keeps each client's table, as the client itself knows it."""

    made: dict[int, Tensor]

    def of(self, clients: Sequence[int], members: int) -> Iterator[Tensor]:
        for client, table in zip(clients, super().of(clients, members), strict=True):
            self.made[client] = table.clone()
            yield table


def _scores(sights: list[Sight]) -> tuple[float, float]:
    """The second looks along each round's direction less their mean, so noise that is the same in all cancels."""
    if not sights:
        return 0.0, 0.0
    pairs = [(seen.cpu().double().numpy(), aim.cpu().double().numpy()) for seen, aim in sights]
    shortest = min(len(seen) for seen, _ in pairs)
    seen, aims = (np.stack([x[:shortest] for x in side]) for side in zip(*pairs, strict=True))
    return sum(float(x @ aim) for x, aim in pairs), float((seen * (aims - aims.mean(0))).sum())


class Trials:
    def __init__(self, server: Server, canary: Canary, train_size: int) -> None:
        self._server, self._canary, self._plan = server, canary, server.setup.plan
        plan, replica = self._plan, server.replica
        self._everyone, self._holder = range(plan.clients), 0
        if plan.has_cohorts and not plan.cohorts_are_secret:  # the claim is for the client drawn most often
            turns = Counter(client for round in range(plan.rounds) for client in plan.cohort(round))
            self._holder = max(turns, key=turns.__getitem__, default=0)
        server.controller = self._steering = _WatchedSteering(replica)
        self._worlds = []
        for holder in (None, self._holder):
            task = canary.task(train_size, plan.clients, holder)
            clients = Clients(server.setup, task, self._everyone, replica.device)
            clients.tables = tables = _WatchedTables(clients.replica, task, self._everyone, Operator(microbatch=_WIDTH))
            list(clients.handle(server.start()))
            self._worlds.append((clients, tables, {name: x.clone() for name, x in clients.export().items()}))
        self._start = {name: x.clone() for name, x in server.export().items()}
        self.observers = self._observers()

    def _observers(self) -> dict[str, Observer]:
        plan, whole = self._plan, sends_whole_tables(self._server.setup.settings)
        remembers, claim = self._server.replica.method.traits.remembers, plan.epsilon()
        colluders = f"{plan.colluders} colluder{'s' * (plan.colluders > 1)}"
        seats = {
            "broadcasts": (True, "the broadcasts", claim, whole),
            "cohorts": (
                plan.cohorts_are_secret,
                "the broadcasts and cohorts",
                plan.epsilon_if_cohorts_are_seen(),
                False,
            ),
            "sum": (plan.noise == "server" and not whole, "the noisy sum", claim, True),
            "upload": (plan.noise == "worker", "the server", plan.epsilon_against_server(), not remembers),
            "table": (remembers, "a client's noisy table", claim, True),
            "colluders": (plan.noise == "shared", f"the server and {colluders}", plan.epsilon_against_server(), True),
            "cheat": (plan.noise == "shared", "a cheating server", plan.epsilon_against_cheating_server(), True),
        }
        return {key: Observer(name, x or 0.0, gaussian) for key, (there, name, x, gaussian) in seats.items() if there}

    def play(self, with_canary: bool) -> dict[str, tuple[float, float, float]]:
        """One whole run. Gives each observer's score for each of the ATTACKS."""
        server, (clients, tables, start) = self._server, self._worlds[with_canary]
        server.restore(self._start)
        clients.restore(start)
        sights, letter, gain = defaultdict(list), list[bytes](), 1.0
        while server.replica.round < self._plan.rounds:
            aim, applied, gain = self._canary.turn_to(server.replica), server.replica.applied, self._steering.gain
            round, tables.made = server.replica.round, {}
            if not server.open_round():
                continue
            compression, upload = server.replica.compression, self._exchanges(clients, letter, round)
            letter = server.updates_since(applied) or []
            # The steering may have moved on, and the round's messages are read at the round's own compression.
            following, server.replica.compression = server.replica.compression, compression
            for key, sight in self._sights(aim, wire.decode(letter[0], server.replica.device), upload, tables.made):
                sights[key].append(sight)
            server.replica.compression = following
        return {key: (*_scores(sights[key]), -math.log(gain)) for key in self.observers}

    def _exchanges(self, clients: Clients, letter: list[bytes], round: int) -> bytes | None:
        """Plays an open round, and returns the holder's upload. Under shared noise, all but a quorum drop out."""
        server, plan, upload, outcome = self._server, self._plan, None, None
        silent = set[int]()
        if plan.noise == "shared":
            cohort = sorted(plan.cohort(round), key=lambda client: client != self._holder)
            silent = set(cohort[plan.min_clients(len(cohort)) :])
        while outcome is None:
            for reply in [reply for data in letter + server.calls(self._everyone) for reply in clients.handle(data)]:
                sender = wire.decode(reply).client if silent or plan.noise == "worker" else None
                if sender == self._holder and wire.kind_of(reply) == wire.Kind.UPLOAD:
                    upload = reply
                if sender not in silent:
                    server.receive(reply, self._everyone)
            letter, outcome = [], server.close_exchange(plan.clients)
        if outcome.abandoned or server.dropped:
            raise FedsketchError(f"a round of the audit failed: {outcome.abandoned or dict(server.dropped)}")
        return upload

    def _sights(
        self, aim: Aim, update: wire.Message, upload: bytes | None, made: dict[int, Tensor]
    ) -> Iterator[tuple[str, Sight]]:
        plan, replica, joined = self._plan, self._server.replica, self._holder in made
        broadcast = dequantise({name: x for name, x in update.tensors.items() if name != "compression"})
        if "table" in broadcast:
            heard = broadcast["table"], aim.table
        else:
            heard = replica.method.direction(broadcast, update.round, {}), aim.gradient
        counted = aim.table
        if plan.count_share:  # the canary is clipped, so its count points down
            counted = torch.cat([counted * math.sqrt(1 - plan.count_share**2), counted.new_tensor([-plan.count_share])])
        if joined or plan.cohorts_are_secret:
            yield "broadcasts", heard
        elif plan.bands > 1:  # the other rounds of a cycle tell of its noise
            yield "broadcasts", (heard[0], torch.zeros_like(heard[1]))
        if plan.noise == "server":
            yield "sum", (uploads.joined(self._steering.total), counted)
        if not joined:
            return
        yield "cohorts", heard
        yield "table", (made[self._holder], counted)
        yield "cheat", (made[self._holder], counted)
        if plan.noise == "shared":  # the colluders hold no data, so their tables are their shares of the noise
            shares = [table for client, table in made.items() if client != self._holder][: plan.colluders]
            yield "colluders", (uploads.joined(self._steering.total) - sum(shares), counted)
        if upload is not None:
            parts = uploads.summand(replica, wire.decode(upload, replica.device).tensors)
            remembers = replica.method.traits.remembers
            yield "upload", (by_name(parts), aim.upload) if remembers else (uploads.joined(parts), counted)
