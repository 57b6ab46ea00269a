"""Whole runs of a small network on two clients. Every example is in every step, so a run without noise is exact."""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

import fedsketch

CLIENTS, EACH = 2, 16
LOSS = nn.CrossEntropyLoss()
USUAL = {"rounds": 3, "batch_size": CLIENTS * EACH, "lr_schedule": "constant", "device": "cpu"}


def network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 2))


def datasets(seed=0):
    """The clients differ in their inputs' mean, so that their local steps drift apart."""
    x = torch.randn(CLIENTS, EACH, 20, generator=torch.Generator().manual_seed(seed))
    return [TensorDataset(x[client] + client, (x[client, :, 0] > 0).long()) for client in range(CLIENTS)]


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def trained(out, data=0, **settings):
    """The flat weights at the end, and the summary. A setting of None takes its default."""
    model, given = network(), {name: x for name, x in (USUAL | settings).items() if x is not None}
    summary = fedsketch.train(model, datasets(data), LOSS, quiet=True, out=out, **given)
    return flat(model), summary
