"""Flower Datasets' real partitioners, on data made here."""

import numpy as np
import pytest
import torch
from torch import nn

import fedsketch
from fedsketch import FedsketchError

partitioners = pytest.importorskip("flwr_datasets.partitioner")
datasets = pytest.importorskip("datasets")


def two_classes(clients):
    return partitioners.PathologicalPartitioner(clients, "label", 2, class_assignment_mode="deterministic")


def dirichlet(clients, seed=1):
    return partitioners.DirichletPartitioner(clients, "label", alpha=0.5, seed=seed)


def unseeded(clients):
    return dirichlet(clients, None)


def too_few(clients):
    return partitioners.IidPartitioner(clients - 1)


def by_writer(clients):
    return partitioners.NaturalIdPartitioner("writer")


def overlapping(clients):
    class Overlapping(partitioners.IidPartitioner):
        def load_partition(self, partition_id):
            return super().load_partition(0)

    return Overlapping(clients)


def test_a_partitioner_shares_out_a_built_in_data_set():
    task = fedsketch.load_task("digits", clients=10, partition=f"{__name__}:two_classes")
    labels = [task.client_data(client)[1] for client in range(10)]
    assert {len(own.unique()) for own in labels} == {2} and sum(map(len, labels)) == task.train_size


@pytest.mark.parametrize(
    ("name", "words"),
    [("unseeded", "give it a seed"), ("too_few", "7 partitions"), ("by_writer", "writer"), ("overlapping", "twice")],
)
def test_a_partitioner_that_would_break_the_guarantee_or_cannot_run_is_refused(name, words):
    with pytest.raises(FedsketchError, match=words):
        fedsketch.load_task("digits", partition=f"{__name__}:{name}")


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_a_partitioners_data_sets_make_a_task(form):
    x, partitioner = np.random.default_rng(0).normal(size=(90, 4)), dirichlet(3)
    partitioner.dataset = datasets.Dataset.from_dict({"x": x, "label": np.arange(90) % 3})
    parts = [partitioner.load_partition(client) for client in range(3)]
    task = fedsketch.Task.from_datasets(nn.Linear(4, 3), [p.with_format(form) for p in parts], nn.CrossEntropyLoss())
    batch = task.client_data(1)
    torch.testing.assert_close(batch["x"], torch.tensor(parts[1][:]["x"]))
    assert task.train_size == 90 and task.loss(task.build_model(), batch).shape == (len(parts[1]),)
