"""A tiny task and tiny files. Their numbers come from `random.random`, which Python keeps the same in every version."""

import math
import random

import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import fedsketch

NAME = "tests.release.toy:task"
LOSS = nn.CrossEntropyLoss()
METRICS = {"accuracy": lambda outputs, targets: outputs.argmax(1) == targets}


def numbers(seed, *shape):
    """Uniform from -1 to 1."""
    source = random.Random(seed)
    return torch.tensor([2 * source.random() - 1 for _ in range(math.prod(shape))]).view(shape)


def model():
    """99 parameters."""
    network = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    network.load_state_dict({name: numbers(name, *x.shape) / 2 for name, x in network.state_dict().items()})
    return network


def dataset(seed, size=12, jitter=0.0):
    """`jitter` moves each input by up to that share, as a stand-in for other rounding."""
    x = numbers(seed, size, 8)
    return TensorDataset(x * (1 + jitter * numbers(f"jitter {seed}", size, 8)), x[:, :3].argmax(1))


def datasets(clients=4, jitter=0.0):
    """Of 9 to 12 examples."""
    return {f"site{client}": dataset(client, 12 - client % 4, jitter) for client in range(clients)}


def task(clients=4):
    return fedsketch.Task.from_datasets(model, datasets(clients), LOSS, dataset("test"), METRICS)


def example_losses(network, batch):
    return nn.functional.cross_entropy(network(batch[0]), batch[1], reduction="none")


def write_files(folder):
    """Two clinics' tables and pictures, with a public test set for each kind."""
    everyone = ["clinic,age,smoker,cost,diagnosis"]
    for name, place in (("north", "tables/north"), ("south", "tables/south"), ("public", "public")):
        rows = [
            f"{round(50 + 30 * a)},{'yes' if b > 0 else 'no'},{100 + 40 * a + 9 * c:.2f},{'ill' if a > b else 'well'}"
            for a, b, c in numbers(name, 12, 3).tolist()
        ]
        path = folder / f"{place}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(["age,smoker,cost,diagnosis", *rows, ""]))
        everyone += [f"{name},{row}" for row in rows if name != "public"]
    (folder / "all.csv").write_text("\n".join([*everyone, ""]))
    for place in ("pictures/north", "pictures/south", "public"):
        for label, level in (("dark", 90), ("light", 160)):
            (folder / place / label).mkdir(parents=True)
            for number in range(2):
                pixels = level + 80 * numbers(f"{place} {label} {number}", 3, 4, 3)
                Image.fromarray(pixels.byte().numpy()).save(folder / place / label / f"{number}.png")
