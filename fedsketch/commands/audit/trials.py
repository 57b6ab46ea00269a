"""Plays the real server against real clients, with the canary or without, and scores what each observer sees."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsketch.commands.audit.canary import Aim, Canary, by_name
from fedsketch.engines.local import LocalLink
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.hub import Done, Hub
from fedsketch.federation.server import Server
from fedsketch.federation.worker import Operator
from fedsketch.methods import WorkerMethod
from fedsketch.privacy.mechanisms import LocalNoise
from fedsketch.privacy.mechanisms.base import Noised
from fedsketch.privacy.mechanisms.encodings import joined
from fedsketch.privacy.plan import Plan
from fedsketch.sketch.quantising import dequantise

ATTACKS = ("projection", "differences", "clip norm")
_WIDTH = 8  # of a strict pass, which holds the canary at most
Sight = tuple[Tensor, Tensor]  # a vector that an observer saw in a round, and the canary's direction in it


@dataclass(frozen=True)
class Observer:
    name: str
    claim: float
    gaussian: bool  # whether it sees the accounted mechanism's output itself, but for rounding


class WatchedLink(LocalLink):
    """Keeps each client's release as the client itself knows it, and the uploads. `silent` clients drop out."""

    def __init__(self, clients: Clients) -> None:
        super().__init__([clients])
        self.made: dict[int, Tensor] = {}
        self.uploads: dict[int, bytes] = {}
        self.silent: set[int] = set()
        worker: Any = clients.worker
        of_round, of_stage = worker.releases, worker.releases_of_stage
        worker.releases = lambda clients, members: self._kept(clients, of_round(clients, members))
        worker.releases_of_stage = lambda index, clients, members: self._kept(
            clients, of_stage(index, clients, members)
        )

    def _kept(self, clients: Sequence[int], releases: Iterator[Tensor]) -> Iterator[Tensor]:
        for client, values in zip(clients, releases, strict=True):
            self.made[client] = values.clone()
            yield values

    def begin(self, plan: Plan, round: int, holders: Collection[int]) -> None:
        """Under a secure sum all but a quorum drop out, and the `holders` are the last to do so."""
        self.made, self.uploads = {}, {}
        if plan.mechanism.counts_colluders:
            cohort = sorted(plan.cohorts.members(round), key=lambda client: client not in holders)
            self.silent = set(cohort[plan.min_clients(len(cohort)) :])

    def known_to_colluders(self, plan: Plan, holders: Collection[int]) -> Tensor | int:
        """The colluders hold no data, so their sums are their shares of the noise."""
        return sum([values for client, values in self.made.items() if client not in holders][: plan.colluders])

    def poll(self) -> Iterator[tuple[int, bytes | Done]]:
        for node, reply in super().poll():
            if isinstance(reply, bytes) and wire.kind_of(reply) == wire.Kind.UPLOAD:
                self.uploads[wire.client_of(reply)] = reply
            if (
                isinstance(reply, Done)
                or wire.kind_of(reply) != wire.Kind.SECURE
                or wire.client_of(reply) not in self.silent
            ):
                yield node, reply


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
        plan = self._plan
        self._holders = list(range(min(plan.sites_per_unit, plan.clients)))
        if plan.cohorts.partial and not plan.cohorts.secret:  # the claim is for the client drawn most often
            turns = Counter(client for round in range(plan.rounds) for client in plan.cohorts.members(round))
            self._holders = [max(turns, key=turns.__getitem__, default=0)]
        tasks = (canary.task(train_size, plan.clients, holders) for holders in ([], self._holders))
        everyone, device = range(plan.clients), server.replica.device
        self._links = [
            WatchedLink(Clients(server.setup, task, everyone, device, Operator(microbatch=_WIDTH))) for task in tasks
        ]
        self._start = {name: x.clone() for name, x in server.export().items()}
        self.observers = self._observers()

    def _observers(self) -> dict[str, Observer]:
        plan, mechanism, whole = self._plan, self._plan.mechanism, self._canary.is_broadcast_whole
        compresses, claim = isinstance(self._server.replica.method, WorkerMethod), plan.epsilon()
        colluders, shared = f"{plan.colluders} colluder{'s' * (plan.colluders > 1)}", mechanism.counts_colluders
        seats = {
            "broadcasts": (True, "the broadcasts", claim, whole),
            "cohorts": (plan.cohorts.secret, "the broadcasts and cohorts", plan.epsilon_if_cohorts_are_seen(), False),
            "sum": (mechanism.trusts_server and not whole, "the noisy sum", claim, True),
            "upload": (mechanism.is_whole_on_client, "the server", plan.epsilon_against_server(), not compresses),
            "table": (compresses, "a client's noisy table", claim, True),
            "colluders": (shared, f"the server and {colluders}", plan.epsilon_against_server(), True),
            "cheat": (
                shared and not mechanism.needs_keys,
                "a cheating server",
                plan.epsilon_against_cheating_server(),
                True,
            ),
        }
        return {key: Observer(name, x or 0.0, gaussian) for key, (there, name, x, gaussian) in seats.items() if there}

    def play(self, with_canary: bool) -> dict[str, tuple[float, float, float]]:
        """One whole run. Gives each observer's score for each of the ATTACKS."""
        server, replica, plan, link = self._server, self._server.replica, self._plan, self._links[with_canary]
        server.restore({name: x.clone() for name, x in self._start.items()})
        link.clients[0].restore(None)
        hub, sights, clip_scale = Hub(server, link), defaultdict(list), 1.0
        hub.wait_for_quorum()
        while replica.round < plan.rounds:
            aim, clip_scale, compression = self._canary.turn_to(replica), replica.clip_scale, replica.compression
            link.begin(plan, replica.round, self._holders)
            if (outcome := hub.play_round()) is None:
                continue
            if outcome.total is None or server.dropped:
                raise FedsketchError(f"a round of the audit failed: {outcome.abandoned or dict(server.dropped)}")
            # A controller may have moved on, and the round's messages are read at the round's own compression.
            following, replica.compression = replica.compression, compression
            for key, sight in self._sights(aim, wire.decode(outcome.update, replica.device), outcome.total, link):
                sights[key].append(sight)
            replica.compression = following
        return {key: (*_scores(sights[key]), -math.log(clip_scale)) for key in self.observers}

    def _sights(self, aim: Aim, update: wire.Message, total: Noised, link: WatchedLink) -> Iterator[tuple[str, Sight]]:
        plan, replica, mechanism, made = self._plan, self._server.replica, self._plan.mechanism, link.made
        broadcast = dequantise({name: x for name, x in update.tensors.items() if name != "compression"})
        if self._canary.is_broadcast_whole:
            heard = broadcast["table"], aim.table
        else:
            heard = replica.method.direction(broadcast, update.round, {}), aim.gradient
        counted = aim.table
        if plan.count_share:  # the canary is clipped, so its count points down
            counted = torch.cat([counted * math.sqrt(1 - plan.count_share**2), counted.new_tensor([-plan.count_share])])
        holders = [client for client in self._holders if client in made]
        if holders or plan.cohorts.secret:
            yield "broadcasts", heard
        elif plan.bands > 1:  # the other rounds of a cycle tell of its noise
            yield "broadcasts", (heard[0], torch.zeros_like(heard[1]))
        if mechanism.trusts_server:
            yield "sum", (joined(total.parts), counted)
        if not holders:
            return
        yield "cohorts", heard
        if mechanism.counts_colluders:
            yield "colluders", (joined(total.parts) - link.known_to_colluders(plan, holders), counted)
        for holder in holders:
            yield "table", (made[holder], counted)
            yield "cheat", (made[holder], counted)
            if isinstance(mechanism, LocalNoise):
                spec, upload = replica.spec(), wire.decode(link.uploads[holder], replica.device)
                parts = mechanism.encoding(spec).decode(upload.tensors)
                yield "upload", (by_name(parts), aim.upload) if spec.after_noise else (joined(parts), counted)
