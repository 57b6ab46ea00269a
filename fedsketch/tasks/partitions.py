"""Shares a data set among simulated clients, so that every example has exactly one.

Each process works the partition out for itself. NumPy's legacy generator is used because its stream is
frozen: two versions that disagreed would put one example on two clients.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings
from fedsketch.tasks.imported import named_object
from fedsketch.tasks.request import DEFAULT_CLIENTS, optional


@dataclass(frozen=True)
class Shares:
    """Two arrays, however many clients there are."""

    order: np.ndarray
    starts: np.ndarray

    @classmethod
    def cut(cls, order: np.ndarray, sizes: np.ndarray | list[int]) -> "Shares":
        return cls(order, np.concatenate([[0], np.cumsum(sizes)]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, client: int) -> np.ndarray:
        return self.order[self.starts[client] : self.starts[client + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[client] for client in range(len(self)))


def partition(labels: np.ndarray, settings: Settings, epoch: int = 0) -> Shares:
    """The indices of each client's examples. An uneven partition may leave a client with none."""
    clients = settings.clients or DEFAULT_CLIENTS
    random = np.random.RandomState([settings.seed, epoch] if epoch else settings.seed)
    if clients > len(labels):
        raise FedsketchError(f"{clients} clients are more than the {len(labels)} training examples")
    order = random.permutation(len(labels))
    if settings.partition == "iid":
        return Shares.cut(order, len(order) // clients + (np.arange(clients) < len(order) % clients))
    if ":" in settings.partition:
        return _by_partitioner(settings.partition, labels, order, clients)
    classes = np.unique(labels)
    if settings.partition == "dirichlet":
        # Gamma(a) is Gamma(a + 1) U^(1/a). Logarithms keep a tiny alpha from rounding every share to zero.
        alpha, shape = settings.dirichlet_alpha, (len(classes), clients)
        logs = np.log(random.gamma(alpha + 1, size=shape)) - random.exponential(size=shape) / alpha
        weights = np.exp(logs - logs.max(1, keepdims=True))
    elif settings.partition == "classes":
        weights = _holders(len(classes), clients, settings.classes_per_client, random)
    else:
        raise FedsketchError(
            f"there is no partition {settings.partition}: use iid, dirichlet, classes, or package.module:function"
        )
    owner = np.empty(len(labels), np.int64)
    for label, shares in zip(classes, weights, strict=True):
        members = order[labels[order] == label]
        ends = np.cumsum(shares)
        owner[members] = np.searchsorted(ends / ends[-1], (np.arange(len(members)) + 0.5) / len(members))
    by_owner = order[np.argsort(owner[order], kind="stable")]
    return Shares.cut(by_owner, np.bincount(owner, minlength=clients))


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


def _by_partitioner(name: str, labels: np.ndarray, order: np.ndarray, clients: int) -> Shares:
    """A Flower Datasets partitioner sees the labels alone. It may leave examples out."""
    datasets, kind = optional("datasets", "datasets"), optional("flwr_datasets.partitioner", "datasets").Partitioner

    def draw() -> Shares:
        partitioner = named_object(name)(clients)
        if not isinstance(partitioner, kind):
            raise FedsketchError(f"{name} must return a flwr_datasets Partitioner, not a {type(partitioner).__name__}")
        try:
            partitioner.dataset = datasets.Dataset.from_dict({"label": labels[order], "index": order})
            if partitioner.num_partitions != clients:
                raise ValueError(f"it makes {partitioner.num_partitions} partitions, not {clients}")
            parts = [np.array(partitioner.load_partition(i)[:]["index"], np.int64) for i in range(clients)]
        except (KeyError, ValueError) as error:
            raise FedsketchError(f"partition {name} failed on a table with the column 'label': {error}") from None
        return Shares.cut(np.concatenate(parts), [len(part) for part in parts])

    shares, again = draw(), draw()
    if len(np.unique(shares.order)) != len(shares.order):
        raise FedsketchError(f"partition {name} deals an example out twice, which would void the guarantee")
    if not (np.array_equal(shares.order, again.order) and np.array_equal(shares.starts, again.starts)):
        raise FedsketchError(f"partition {name} differs from call to call, so processes would disagree: give it a seed")
    return shares
