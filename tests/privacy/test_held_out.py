"""No unit is both trained on and evaluated, and a ledger gives credit for that and for nothing else."""

import dataclasses
import random

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedsketch import FedsketchError, Task, train
from fedsketch.engines.local import LocalLink
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.privacy.stages import is_held_out
from fedsketch.problem.evaluation import Evaluation
from fedsketch.queries.data import ClientData
from tests.staged import clients_for, job_for, marked_task, play, values_with
from tests.wiring import CPU, answering, around_local_noise, node_for

EVALUATION = 3


def test_the_hash_is_splitmix64_and_takes_its_share():
    first = 0xE220A8397B1DCDAF / 2**64  # its published first output for the seed 0
    assert [bool(is_held_out(torch.tensor([0]), first + x)) for x in (-1e-12, 1e-12)] == [False, True]
    assert float(is_held_out(torch.arange(-50_000, 50_000), 0.2).double().mean()) == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("rows_of_person", [None, 4])
def test_each_unit_is_on_one_side_also_across_a_resume(tmp_path, monkeypatch, rows_of_person):
    marks, evaluated = {}, torch.zeros(160, dtype=torch.bool)

    def noted(add, table, client, step):
        marks[step] = marks.get(step, False) | (table != 0)
        return add(table)

    def scored(self, model, batch, units, real=Evaluation.bounded_sum):
        evaluated.logical_or_(batch[0].any(0))
        return real(self, model, batch, units)

    around_local_noise(monkeypatch, noted)
    monkeypatch.setattr(Evaluation, "bounded_sum", scored)
    for part in ({"stop_after": 1}, {"resume": True}):
        train(marked_task(rows_of_person=rows_of_person), **values_with(out=tmp_path / "run", quiet=True, **part))
    assert all(torch.equal(marks[step], ~evaluated) for step in (-1, -2, 0, 1, 2, -3))
    units = evaluated.view(-1, rows_of_person or 1)
    assert torch.equal(units.any(1), units.all(1)) and 0.05 < evaluated.double().mean() < 0.4


class Augmented:
    def __init__(self, rows, draw):
        self._rows, self._draw = rows, draw

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        return torch.tensor([self._draw()]), self._rows[index]


def sides_of(task):
    """The labels that a new process trains on, and those that it holds out."""
    data = ClientData(task, job_for(task, holdout=0.3).server.setup.plan, CPU)
    return [set(rows.batch[1].tolist()) for rows in (data.of(0), data.held_out(0))]


def augmented(rows, draw):
    return Task.from_datasets(nn.Linear(1, 1), [Augmented(rows, draw)], nn.MSELoss())


@pytest.mark.parametrize("draw", [lambda: float(torch.rand(())), random.random])
def test_a_rows_side_depends_neither_on_its_augmentation_nor_on_the_other_rows(draw):
    _, held_out = sides_of(augmented(range(100), draw))
    assert 15 < len(held_out) < 45 and sides_of(augmented(range(100), draw))[1] == held_out
    assert sides_of(augmented(range(99, 9, -1), draw))[1] == held_out - set(range(10))


def test_rows_that_never_read_the_same_are_not_held_out(caplog):
    own_generator = augmented(range(100), random.Random(0).random)
    plain = dataclasses.replace(
        marked_task(clients=1, stages=False),
        client_data=lambda _: (torch.rand(100, 40), torch.arange(100)),
        has_fixed_rows=False,
    )
    assert sides_of(own_generator) == sides_of(plain) == [set(range(100)), set()]
    assert "holds nothing out" in caplog.text


def test_rows_that_read_the_same_only_by_chance_are_not_held_out():
    flips = random.Random(0)
    assert sides_of(augmented(range(100), lambda: float(flips.random() < 0.5))) == [set(range(100)), set()]


def test_nothing_is_held_out_by_default_where_only_the_user_knows_whether_the_rows_are_fixed():
    task = dataclasses.replace(marked_task(), has_fixed_rows=False)
    assert [job_for(x).server.setup.plan.held_out for x in (marked_task(), task)] == [0.2, 0]


class Site:
    """One client and its ledger."""

    def __init__(self, path, limit=20):
        self.ledger = Ledger.create(path, LedgerTerms(limit, 1e-5, "example", "nobody"))

    def answer(self, moves=None, files={}, **values):  # noqa: B006
        """Returns the squared mu that the moves were charged, over the evaluation's."""
        job, before = job_for(marked_task(clients=1), noise="worker", **values), self._spent()
        play(job.server, LocalLink([clients_for(job, self.ledger.path, files=files)]), moves)
        return (self._spent() - before) * job.server.setup.plan.stages[EVALUATION].noise_multiplier ** 2

    def _spent(self):
        return sum(x.steps / x.multiplier**2 for x in self.ledger.statement()[1])


TRAINING = [0, 1, None, None, None, 2]


def test_the_credit_pays_for_one_evaluation(tmp_path):
    site = Site(tmp_path / "a")
    assert site.answer() == pytest.approx(1, abs=1e-3)
    assert site.answer([EVALUATION]) == pytest.approx(1)


def test_the_credit_is_only_what_was_paid(tmp_path):
    site = Site(tmp_path / "a")
    assert site.answer([EVALUATION]) == pytest.approx(1)
    assert site.answer([0]) == pytest.approx(0.2)
    assert site.answer([EVALUATION]) == pytest.approx(0.8)


@pytest.mark.parametrize("other", [{"holdout": 0.4}, {"seed": 1}, {"files": {"columns.toml": b"other"}}])
def test_another_plan_or_other_files_get_no_credit(tmp_path, other):
    site = Site(tmp_path / "a")
    site.answer(TRAINING)
    assert site.answer([EVALUATION], **other) == pytest.approx(1)
    assert site.answer([EVALUATION]) == pytest.approx(0, abs=1e-3)


def test_files_that_a_nodes_own_code_reads_also_name_the_credit(tmp_path):
    site, costs = Site(tmp_path / "a"), []
    for content, moves in ((b"one", TRAINING), (b"other", [EVALUATION])):
        job = job_for(dataclasses.replace(marked_task(clients=1), files={"scale": content}), noise="worker")
        node = node_for(0, 1, {"ledger": site.ledger.path}, lambda settings, files: marked_task(clients=1))
        play(job.server, LocalLink([answering(node)]), moves)
        costs.append(site.ledger.statement()[0])
    assert costs[1] == pytest.approx(2 * costs[0], rel=2e-3)


def test_room_is_checked_for_all_the_stages_before_any_is_answered(tmp_path):
    assert Site(tmp_path / "a", 3.1).answer(epsilon=3) == pytest.approx(1, abs=1e-3)
    site = Site(tmp_path / "b", 2.98)  # enough for all but the last stage before the evaluation
    with pytest.raises(FedsketchError, match="its limit is"):
        site.answer(epsilon=3)
    assert site.ledger.statement() == (0, [])


def test_another_ledger_is_noticed_between_the_first_stages(tmp_path):
    job, (first, other) = job_for(marked_task(clients=1), noise="worker"), (Site(tmp_path / x, 3.1) for x in "ab")
    play(job.server, LocalLink([clients_for(job, first.ledger.path)]), [0])
    with pytest.raises(FedsketchError, match="another ledger"):
        play(job.server, LocalLink([clients_for(job, other.ledger.path)]), [1])
    assert all(x.total for x in play(job.server, LocalLink([clients_for(job, first.ledger.path)]), [*TRAINING[1:], 3]))


def _own_loss(outputs, targets):
    return (outputs[:, 0] - targets).abs().mean()


@pytest.mark.parametrize(
    ("outputs", "loss", "label", "as_dicts", "metric"),
    [
        (3, nn.CrossEntropyLoss(), lambda x: x.argmax(1), False, "accuracy"),
        (2, nn.CrossEntropyLoss(), lambda x: (x[:, 0] > 0).long(), True, "auroc"),
        (1, nn.BCEWithLogitsLoss(), lambda x: (x[:, 0] > 0).float(), False, "auroc"),
        (1, nn.MSELoss(), lambda x: x[:, 0], False, "r2"),
        (1, _own_loss, lambda x: x[:, 0], False, "loss"),
    ],
)
def test_train_with_no_test_set_gives_held_out_metrics(tmp_path, outputs, loss, label, as_dicts, metric):
    x = torch.randn(1000, 3)
    data = [{"x": a, "label": b} for a, b in zip(x, label(x), strict=True)] if as_dicts else TensorDataset(x, label(x))
    values = values_with(
        out=tmp_path / "run", quiet=True, rounds=4, lr=1, momentum=0, epsilon=20, repeatable_noise=True
    )
    summary = train(nn.Linear(3, outputs), [data], loss, **values)
    low, high = summary["held_out"]["intervals"][metric]
    assert low <= summary["metrics"][metric] <= high
    assert summary["metrics"][metric] < 0.5 if metric == "loss" else summary["metrics"][metric] > 0.6


@pytest.mark.parametrize(
    ("rows", "values", "why"),
    [(50, {}, "holds no units out"), (200, {"epsilon": 0.05}, "too few"), (200, {"on_round": lambda _: 1}, "ended")],
)
def test_a_run_with_no_metrics_says_why(tmp_path, capsys, rows, values, why):
    data = TensorDataset(torch.randn(rows, 3), torch.randint(2, (rows,)))
    values = values_with(out=tmp_path / "run", repeatable_noise=True, **values)
    assert not train(nn.Linear(3, 2), [data], nn.CrossEntropyLoss(), **values)["metrics"]
    assert why in " ".join(capsys.readouterr().out.split())
