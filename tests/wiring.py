"""A server and its clients, wired by hand so that tests can look at every message."""

import dataclasses
import functools
import types

import torch
from torch import nn

from fedsketch.config import builder, planning, workers
from fedsketch.config.nodes import NodeConfig
from fedsketch.config.plugins import choose, method_named
from fedsketch.config.preparation import prepare
from fedsketch.engines.local import LocalLink
from fedsketch.engines.node import Node
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.hub import Hub
from fedsketch.federation.worker import Operator
from fedsketch.privacy.mechanisms import MECHANISMS
from fedsketch.privacy.mechanisms.base import Bounded
from fedsketch.privacy.mechanisms.plain import PlainMechanism
from fedsketch.problem.recipe import Recipe
from fedsketch.problem.scoring import mean_scores
from fedsketch.problem.task import Task
from fedsketch.queries.gradients import Gradients
from fedsketch.settings import BUILT_IN, parse
from fedsketch.tasks import classification, load_task

CPU = torch.device("cpu")
METHODS = {name: type(method_named(name)) for name in BUILT_IN["method"]}


def federation_on(task, /, device="cpu", **values):
    """Toy tasks get the defaults of digits."""
    job = prepare(parse({"device": str(device), **values}), "local", task)
    server, held = job.server, range(job.task.clients)
    operator = Operator(job.settings.ledger, is_the_server=True)
    return server, Clients(server.setup, job.task, held, server.replica.device, operator)


def settings_of(party):
    """Those of a server or of clients, with all their defaults, as they travel."""
    return planning.from_json(party.setup.text)[0]


def setup_for(settings, plan):
    return builder.build(settings, plan, choose(settings))


def start_with(server, text):
    """The server's start, with other settings or another plan in it."""
    start = wire.decode(server.start())
    start.tensors["setup"] = wire.pack_bytes(text.encode())
    return start


def node_for(index, count, own, task=None, **options):
    """`own` are its operator's settings."""
    return Node(NodeConfig(index, count, parse(own), task, **options))


def answering(node):
    """The node as a local link takes it, with its refusals as replies."""
    return types.SimpleNamespace(handle=lambda data: node.answer([data]))


def federation(**values):
    return federation_on(None, **values)


def toy_task(seed=0, clients=3, changed=None):
    """Clients with 10 random examples each, and a model of 163 parameters. Client `changed` has other examples."""
    random = torch.Generator().manual_seed(seed)
    x, y = torch.randn(clients + 1, 10, 12, generator=random), torch.randint(3, (clients + 1, 10), generator=random)
    if changed is not None:
        x[changed] = 1 - 3 * x[changed]
    return Task(
        build_model=lambda: nn.Sequential(nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 3)),
        loss=classification.cross_entropy,
        score=classification.score,
        client_data=lambda client: (x[client], y[client]),
        test_data=(x[clients], y[clients]),
        train_size=10 * clients,
        clients=clients,
        model="mlp",
        recipe=Recipe(name="digits"),  # so it has the defaults of that task
    )


def roomy(method):
    """A compression that the toy model allows."""
    return {"compression": 2} if "compression" in METHODS[method].takes else {}


def replies(clients, *messages):
    return [reply for message in messages for reply in clients.handle(message)]


def ask(server, clients):
    """Brings the clients up to date, opens a round, and returns their replies."""
    replies(clients, server.start())
    server.open_round()
    return replies(clients, *server.calls(clients.held))


def step(server, messages):
    """Closes an exchange."""
    everyone = range(server.setup.plan.clients)
    for message in messages:
        server.receive(message, everyone)
    return server.close_exchange(len(everyone))


class Recording(LocalLink):
    def __init__(self, nodes):
        super().__init__(nodes)
        self.messages, self.received = [], []

    def send(self, node, letter):
        self.messages += letter
        super().send(node, letter)

    def poll(self):
        for node, reply in super().poll():
            if isinstance(reply, bytes):
                self.messages.append(reply)
                self.received.append(reply)
            yield node, reply


def play(server, link):
    """Plays the rounds that are left, and returns their outcomes."""
    hub, outcomes = Hub(server, link), []
    while server.replica.round < server.setup.plan.rounds:
        hub.wait_for_quorum(everyone=not outcomes)
        outcomes.append(hub.play_round())
    hub.share_model()
    return outcomes


def transcript(server, clients):
    """Every message of a run after the greetings."""
    link = Recording([clients])
    play(server, link)
    return link.messages[2:]


def observed_totals(server):
    """A list that gains the parts of each round's noisy sum, with its multiplier. The server no longer adapts."""
    seen = []
    server.controllers = [types.SimpleNamespace(observe=lambda *observed: seen.append(observed) or {})]
    return seen


def around_local_noise(monkeypatch, wrapper):
    """Under any mechanism, a client releases `wrapper(add_noise, table, client, step)` for its clipped sum."""

    def wrapped(mechanism, real, bounded, client, step, members=1):
        def add_noise(table):
            return real(mechanism, Bounded(table), client, step, members)

        return wrapper(add_noise, bounded.values, client, step)

    for kind, real in [(kind, kind.add_local_noise) for kind in MECHANISMS.values()]:
        monkeypatch.setattr(kind, "add_local_noise", functools.partialmethod(wrapped, real))


def use_the_ordinary_clipper(monkeypatch):
    """A fault: runs that are built from now on clip as for a trusted server, in passes that it and their data shape."""

    def build_worker(settings, *rest):
        def ordinary(model, loss, data, width):
            return Gradients(model, loss, data, settings.microbatch)

        monkeypatch.setattr(workers, "StrictGradients", ordinary)
        return workers.build_worker(settings, *rest)

    monkeypatch.setattr(builder, "build_worker", build_worker)


def remove_norm_limits(monkeypatch):
    """A fault: the server scales no upload down."""
    monkeypatch.setattr(PlainMechanism, "limits", lambda *_: {})


def encoding_of(server):
    """How uploads travel in its round."""
    return server.setup.plan.mechanism.encoding(server.replica.spec())


def tables_in(messages):
    return torch.stack([wire.decode(message).tensors["table"] for message in messages]).double()


def train(server, clients):
    play(server, LocalLink([clients]))
    return mean_scores(load_task(settings_of(server)), server.replica.model)["accuracy"]


def with_data(task, client, data):
    return dataclasses.replace(task, client_data=lambda c: data if c == client else task.client_data(c))


def wide_task(clients):
    """26,003 parameters, so that one table is a large sample of its noise."""
    model = lambda: nn.Sequential(nn.Linear(12, 1625), nn.Tanh(), nn.Linear(1625, 3))  # noqa: E731
    return dataclasses.replace(toy_task(clients=clients), build_model=model)
