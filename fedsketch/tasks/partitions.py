"""Shares a data set among simulated clients, so that every example has exactly one.

Each process works the partition out for itself. NumPy's legacy generator is used because its stream is
frozen: two versions that disagreed would put one example on two clients.
"""

import numpy as np

from fedsketch.errors import FedsketchError
from fedsketch.protocol.settings import Settings


def partition(labels: np.ndarray, settings: Settings, epoch: int = 0) -> list[np.ndarray]:
    """The indices of each client's examples. An uneven partition may leave a client with none."""
    assert settings.clients is not None
    clients, random = settings.clients, np.random.RandomState([settings.seed, epoch] if epoch else settings.seed)
    if clients > len(labels):
        raise FedsketchError(f"{clients} clients are more than the {len(labels)} training examples")
    order = random.permutation(len(labels))
    if settings.partition == "iid":
        return np.array_split(order, clients)
    classes = np.unique(labels)
    if settings.partition == "dirichlet":
        # Gamma(a) is Gamma(a + 1) U^(1/a). Logarithms keep a tiny alpha from rounding every share to zero.
        alpha, shape = settings.dirichlet_alpha, (len(classes), clients)
        logs = np.log(random.gamma(alpha + 1, size=shape)) - random.exponential(size=shape) / alpha
        weights = np.exp(logs - logs.max(1, keepdims=True))
    else:
        weights = _holders(len(classes), clients, settings.classes_per_client, random)
    owner = np.empty(len(labels), np.int64)
    for label, shares in zip(classes, weights, strict=True):
        members = order[labels[order] == label]
        ends = np.cumsum(shares)
        owner[members] = np.searchsorted(ends / ends[-1], (np.arange(len(members)) + 0.5) / len(members))
    by_owner = order[np.argsort(owner[order], kind="stable")]
    return np.split(by_owner, np.cumsum(np.bincount(owner, minlength=clients))[:-1])


def _holders(classes: int, clients: int, each: int, random: np.random.RandomState) -> np.ndarray:
    """(classes, clients): 1 where a client holds a class. The classes are dealt out in turn."""
    least = -(-classes // clients)
    if not least <= each <= classes:
        raise FedsketchError(
            f"classes-per-client must be from {least} to {classes} for {clients} clients to hold "
            f"all {classes} classes, not {each}"
        )
    deals = np.arange(clients * each)
    holds = np.zeros((classes, clients))
    holds[random.permutation(classes)[deals % classes], deals // each] = 1
    return holds
