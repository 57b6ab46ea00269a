"""Real sites with their keys, policies and ledgers, and a server that tells each of them whatever a test likes."""

import dataclasses
import itertools
import types

import numpy as np

from experiments.sites.consortium import Consortium, made_up_table
from fedsketch.config.offers import Offer, with_offers
from fedsketch.config.preparation import prepare
from fedsketch.config.sites import SiteFolder
from fedsketch.engines.sites.site import Site
from fedsketch.federation import roster, sessions, wire
from fedsketch.federation.wire import Kind
from fedsketch.privacy.secure_sum.signed import Session
from fedsketch.settings import parse

JOB = {"task": "csv", "label": "ill", "classes": "no,yes", "epsilon": 3}
_STREAM = types.SimpleNamespace(say_deciding=lambda: None)


class Cheat:
    def __init__(self, folder, monkeypatch, sites=4, limit=8):
        tables = [made_up_table(folder / f"{number}.csv", number, 60) for number in range(sites)]
        self.group = Consortium(folder, tables, limit)
        self.roster, self.everyone = roster.read(roster.Roster, self.group.roster), range(sites)
        self.sites, self.masks, self.proposals = {}, [], []
        real = Session.mask

        def mask(session, *args):
            self.masks.append((session._client, real(session, *args)))
            return self.masks[-1][1]

        monkeypatch.setattr(Session, "mask", mask)
        for number in self.everyone:
            self.restart(number)

    def folder(self, number):
        return self.group.folder / self.group.names[number]

    def restart(self, number, accepts=True):
        own = SiteFolder.open(self.folder(number))
        self.roster.write(own.path / roster.ROSTER)
        self.sites[number] = Site(own, self.roster, lambda text: self.proposals.append(text) or accepts, stays=True)

    def set_policy(self, number, **changes):
        own = SiteFolder.open(self.folder(number)).policy
        own.model_copy(update=changes).write(self.folder(number) / "site.toml")
        self.restart(number)

    def plan(self, **changes):
        """A new run, which no site has been told of."""
        offers = {name: Offer(columns=["age", "weight", "ill"]) for name in self.group.names}
        values = {name: x for name, x in (JOB | changes).items() if x is not None} | {"roster": self.group.roster}
        self.server = prepare(with_offers(parse(values), offers, len(offers)), "sites").server
        self.keys = {}
        return self.server

    def tell(self, number, message):
        data = message if isinstance(message, bytes) else message.encode()
        return [wire.decode(reply) for reply in self.sites[number]._replies(data, _STREAM)]

    def greet(self, *numbers):
        for number in numbers or self.everyone:
            (hello,) = self.tell(number, self.server.start())
            assert refusal_in([hello]) is None
            self.keys |= sessions.keys_in(hello.tensors)

    def ask(self, listed=None, stage=0, **tensors):
        ask = self.server.replica.ask(stage)
        return dataclasses.replace(ask, tensors=ask.tensors | sessions.as_tensors(listed or self.keys) | tensors)

    def only(self, *numbers):
        return {number: self.keys[number] for number in numbers}

    def play(self, stage=None):
        """Honestly."""
        server = self.server
        server.keys = self.keys
        assert server.open_round() if stage is None else server.open_stage(stage)
        for number in self.everyone:
            for reply in self.tell(number, *server.calls(range(number, number + 1))):
                server.receive(reply.encode(), self.everyone)
        outcome = server.close_exchange(len(self.everyone))
        for number in self.everyone:
            self.tell(number, outcome.update)
        return outcome

    def opened(self):
        """The sets of sites whose masks cancel, if each upload so far is added, subtracted or left out."""
        found = []
        for signs in itertools.product((0, 1, -1), repeat=len(self.masks)):
            used = [(sign, *masked) for sign, masked in zip(signs, self.masks, strict=True) if sign]
            if used and used[0][0] == 1 and not (sum(s * x[:16].astype(np.int64) for s, _, x in used) % 2**16).any():
                found.append([number for _, number, _ in used])
        return found

    def charges(self, number):
        return sum(release.steps for release in SiteFolder.open(self.folder(number)).ledger.statement()[1])


def refusal_in(replies):
    texts = [wire.unpack_bytes(x.tensors["refusal"]).decode() for x in replies if x.kind == Kind.HELLO]
    return next(filter(None, texts), None)
