"""A server and its clients, wired by hand so that tests can look at every message."""

import torch
from torch import nn

from fedsketch.engines.driver import prepare
from fedsketch.methods import METHODS
from fedsketch.protocol import wire
from fedsketch.protocol.client import Clients
from fedsketch.protocol.server import Server
from fedsketch.protocol.settings import parse
from fedsketch.protocol.setup import Setup, make_plan
from fedsketch.protocol.task import Task
from fedsketch.tasks import classification, resolve, with_learning_rate


def federation(**values):
    job = prepare(parse({"device": "cpu", **values}), "local")
    return job.server, Clients(
        job.server.setup, job.task, range(job.server.setup.settings.clients), torch.device("cpu")
    )


def toy_task(seed=0):
    """Three clients with 10 random examples each, and a model of 163 parameters."""
    random = torch.Generator().manual_seed(seed)
    x, y = torch.randn(4, 10, 12, generator=random), torch.randint(3, (4, 10), generator=random)
    return Task(
        build_model=lambda: nn.Sequential(nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 3)),
        loss=classification.cross_entropy,
        score=classification.score,
        client_data=lambda client: (x[client], y[client]),
        test_data=(x[3], y[3]),
        train_size=30,
        clients=3,
    )


def federation_on(task, device="cpu", **values):
    settings, device = resolve(parse({"clients": 3, "model": "mlp", **values}), task.train_size), torch.device(device)
    plan = make_plan(settings, task.train_size)
    setup = Setup(with_learning_rate(settings, plan), plan)
    return Server(setup, task, device), Clients(setup, task, range(settings.clients), device)


def roomy(method):
    """A compression that the toy model allows."""
    return {"compression": 2} if "compression" in METHODS[method].takes else {}


def transcript(server, clients):
    """Every message of a run after the first."""
    messages, message = [], server.start()
    while uploads := clients.handle(message):
        message = server.step(uploads)
        messages += [*uploads, message]
    return messages


def tables_in(messages):
    return torch.stack([wire.decode(message).tensors["table"] for message in messages]).double()


def train(server, clients):
    transcript(server, clients)
    return server.evaluate()["accuracy"]
