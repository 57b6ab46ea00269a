"""A server and its clients, wired by hand so that tests can look at every message."""

import torch

from fedsketch.engines.driver import prepare
from fedsketch.protocol import wire
from fedsketch.protocol.client import Clients
from fedsketch.protocol.settings import parse


def federation(**values):
    job = prepare(parse({"device": "cpu", **values}), "local")
    return job.server, Clients(
        job.server.setup, job.task, range(job.server.setup.settings.clients), torch.device("cpu")
    )


def tables_in(messages):
    return torch.stack([wire.decode(message).tensors["table"] for message in messages]).double()


def train(server, clients):
    message = server.start()
    while uploads := clients.handle(message):
        message = server.step(uploads)
    return server.evaluate()["accuracy"]
