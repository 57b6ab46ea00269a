"""A person is sampled and clipped as one, however the ids are given."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedsketch import FedsketchError, Task, train
from fedsketch.engines.local import LocalLink
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from tests.staged import ROWS, clients_for, job_for, marked_task, play, sums_of, values_with
from tests.wiring import around_local_noise


def rounds_of(noise="server", **values):
    """For each round, person and row: what the row added to the sum."""
    job = job_for(marked_task(rows_of_person=4, stages=False), noise=noise, rounds=8, batch_size=20, **values)
    sums = sums_of(clients := clients_for(job))
    play(job.server, LocalLink([clients]))
    return torch.stack(sums).view(8, 4, ROWS, 4).sum(1).abs()


@pytest.mark.parametrize("noise", ["server", "worker", "shared"])
def test_a_person_is_sampled_and_clipped_as_one(noise):
    added = rounds_of(noise, repeatable_noise=True)
    drawn = added.any(2)
    assert torch.allclose(added[drawn], torch.tensor(0.5, dtype=added.dtype), atol=1e-4)
    assert 0.4 < drawn.double().mean() < 0.6 and not torch.equal(drawn[0], drawn[1])


def test_the_example_as_the_unit_splits_people():
    added = rounds_of(unit="example", repeatable_noise=True)
    assert (added.any(2) != added.all(2)).any() and added.norm(dim=2).max() > 1.4


@pytest.mark.parametrize(
    ("ids", "norm"),
    [
        ([7, 7.0, "7", " 7"], 1),
        (np.array(["a", "b", "a", "b"]), 2),
        (torch.tensor([1, 2, 3, 1]), 3),
        (None, 4),
    ],
)
def test_train_clips_by_the_ids(tmp_path, monkeypatch, ids, norm):
    sums, data = [], TensorDataset(torch.ones(4, 3), torch.full((4,), 1e3))
    around_local_noise(monkeypatch, lambda add, table, *_: sums.append(table) or add(table))
    values = values_with(rounds=1, batch_size=norm, out=tmp_path / "run", quiet=True)
    summary = train(nn.Linear(3, 1), [data], nn.MSELoss(), person_ids=None if ids is None else [ids], **values)
    assert float(sums[0].norm()) == pytest.approx(norm, rel=1e-3)
    assert (summary["unit"], summary["sample_rate"]) == ("example" if ids is None else "person", 1)


@pytest.mark.parametrize("ids", [[[1, 2]], [[1, 2, None]], [[1, 2, float("nan")]], [[1, 2, ""]], {"a": [1, 2, 3]}, [1]])
def test_ids_that_do_not_name_a_person_for_each_example_are_refused(ids):
    with pytest.raises(FedsketchError, match="id"):
        Task.from_datasets(
            nn.Linear(3, 1), [TensorDataset(torch.ones(3, 3), torch.ones(3))], nn.MSELoss(), person_ids=ids
        )


def test_the_person_needs_ids_that_stay_with_their_rows():
    with pytest.raises(FedsketchError, match="needs an id"):
        job_for(marked_task(), unit="person")
    with pytest.raises(FedsketchError, match="change clients"):
        dataclasses.replace(marked_task(rows_of_person=2), redrawn_data=lambda client, epoch: ())


@pytest.mark.parametrize(("sites", "warns"), [(2, True), (3, False)])
def test_a_process_warns_of_an_id_at_more_clients_than_declared(caplog, sites, warns):
    clients_for(job_for(marked_task(rows_of_person=3 * ROWS), sites_per_person=sites))
    assert ("--sites-per-person 3" in caplog.text) == warns


def paid(path, protects, **values):
    ledger = Ledger.create(path, LedgerTerms(50, 1e-5, protects, "nobody"))
    task = marked_task(clients=1, rows_of_person=4, stages=False)
    job = job_for(task, noise="worker", noise_multiplier=4, batch_size=5, **values)
    play(job.server, LocalLink([clients_for(job, path)]))
    return [dataclasses.astuple(release) for release in ledger.statement()[1]]


def test_what_a_ledger_charges_depends_on_both_units(tmp_path):
    assert paid(tmp_path / "a", "person") == [(4, 0.5, 3)]
    assert paid(tmp_path / "b", "example") == [(2, 1, 3)]  # a row can turn its person's sketch round
    with pytest.raises(FedsketchError, match="use --unit person"):
        paid(tmp_path / "c", "person", unit="example")
    with pytest.raises(FedsketchError, match="use --unit client"):
        paid(tmp_path / "d", "client")


def test_several_clients_cannot_share_a_person_ledger(tmp_path):
    Ledger.create(tmp_path / "a", LedgerTerms(50, 1e-5, "person", "nobody"))
    with pytest.raises(FedsketchError, match="cannot be shared"):
        clients_for(job_for(marked_task(rows_of_person=4), noise="worker"), tmp_path / "a")
