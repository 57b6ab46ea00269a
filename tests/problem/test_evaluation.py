import json
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as oracle
from torch import nn
from torch.utils.data import TensorDataset

from fedsketch import FedsketchError, Task
from fedsketch.problem.evaluation import MeanScores, Regression, TwoClasses, as_data, evaluation_for
from fedsketch.problem.evaluation.outputs import RowValues
from fedsketch.tasks.classification import score

KINDS = {
    "two": {"classes": 2},
    "many": {"classes": 3},
    "scaled": {"classes": 1, "scale": lambda model: (0.5, 2.0)},
    "unscaled": {"classes": 1},
    "means": {"names": ("loss", "accuracy")},
}


def identity(width):
    model = nn.Linear(width, width, bias=False)
    nn.init.eye_(model.weight)
    return model


def problem(kind, rows, seed=0):
    """A calibrated model, and rows whose inputs are its outputs."""
    torch.manual_seed(seed)
    x = torch.randn(rows, KINDS[kind].get("classes", 3))
    y = x[:, 0] + torch.randn(rows) if x.shape[1] == 1 else torch.multinomial(x.softmax(1), 1)[:, 0]
    return identity(x.shape[1]), (x, y)


def released(evaluation, model, batch, deviation, units=None, claimed=None):
    total = evaluation.bounded_sum(model, batch, torch.arange(len(batch[0])) if units is None else units)
    noisy = total + deviation * torch.randn_like(total)
    return as_data(evaluation.finish(model, noisy, deviation if claimed is None else claimed))


def reference(kind, x, y):
    x = x.double()
    if x.shape[1] == 1:
        return {"r2": oracle.r2_score(y, x), "absolute_error": oracle.mean_absolute_error(y, x)}
    chances, classes = x.softmax(1), F.one_hot(y)
    found = {"accuracy": oracle.accuracy_score(y, x.argmax(1)), "loss": float(F.cross_entropy(x, y))}
    if kind == "two":
        chances, classes = chances[:, 1], y
        found |= {"mean_risk": float(chances.mean()), "true_rate": float(y.double().mean())}
    if kind != "means":
        found["auroc"] = oracle.roc_auc_score(classes, chances)
        found["auprc"] = oracle.average_precision_score(classes, chances)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_exact_figures_match_scikit_learn_and_private_ones_are_near(kind):
    (model, batch), evaluation = problem(kind, 3000), evaluation_for(score, **KINDS[kind])
    exact, private = evaluation.exact(model, batch), released(evaluation, model, batch, 0.3)
    assert evaluation.row_values.shape_for(model, batch)[0] > 1 and model.training
    assert exact["metrics"].keys() == private["metrics"].keys() == private["intervals"].keys()
    for name, value in reference(kind, *batch).items():
        assert exact["metrics"][name] == pytest.approx(value, abs=1e-5), name
        low, high = private["intervals"][name]
        assert value - 0.13 < low < value < high < value + 0.13, name
    assert exact["curves"].keys() == private["curves"].keys() and private["units"] == pytest.approx(3000, rel=0.02)
    for name, curve in (*exact["curves"].items(), *private["curves"].items()):
        if name == "roc":
            assert oracle.auc(curve["x"], curve["y"]) == pytest.approx(exact["metrics"]["auroc"], abs=0.01)
        else:
            assert curve["y"] == pytest.approx(curve["x"], abs=0.25 if name == "observed" else 0.1)
    assert json.loads(json.dumps(private, allow_nan=False)) == private


def test_a_model_that_overstates_risks_shows_it():
    model, (x, y) = problem("two", 3000)
    x[:, 1] += 1
    found = released(TwoClasses(), model, (x, y), 1.0)
    assert found["intervals"]["calibration_error"][0] > 0.1
    assert found["intervals"]["mean_risk"][0] > found["intervals"]["true_rate"][1]


def test_scores_that_share_a_bin_widen_the_interval():
    model, (x, y) = problem("two", 2000)
    batch = x / 1000 + torch.tensor([0, -2.06]), y
    low, high = released(TwoClasses(), model, batch, 0)["intervals"]["auroc"]
    assert low < 0.5 < 0.7 < reference("two", *batch)["auroc"] < high


@pytest.mark.parametrize("bound", [1, 5])
@pytest.mark.parametrize("kind", KINDS)
def test_a_unit_moves_the_sum_by_at_most_one_whatever_its_rows(kind, bound):
    (model, (x, y)), evaluation = problem(kind, 80), evaluation_for(score, bound=bound, **KINDS[kind])
    units = torch.tensor([0] * 40 + [1] * 20 + [2] * 6 + [3] * 2 + list(range(4, 16)))
    x[:40], y[:40] = x[0].clone(), y[0].clone()
    x[60], x[61], x[62], y[63] = torch.nan, torch.inf, 3e38, 99
    total = evaluation.bounded_sum(model, (x, y), units)
    assert total.dtype == torch.float64 and total.shape == (evaluation.cells(model),)
    others = [evaluation.bounded_sum(model, (x[units != u], y[units != u]), units[units != u]) for u in range(5)]
    moves = [float((total - each).norm()) for each in others]
    assert max(moves) <= 1 and moves[0] > 0.95


@pytest.mark.parametrize("kind", KINDS)
def test_noise_alone_gives_no_metrics(kind):
    (model, (x, y)), evaluation = problem(kind, 4), evaluation_for(score, **KINDS[kind])
    for batch in (x[:0], y[:0]), (x * torch.nan, y):
        assert not evaluation.exact(model, batch)["metrics"]
        assert not any(released(evaluation, model, batch, deviation)["metrics"] for deviation in (0, 3))


@pytest.mark.parametrize("scale", [(np.nan, 1), (0, 0), (1e308, 1e-308), (0, -np.inf)])
def test_a_hostile_scale_raises_nothing(scale):
    model, batch = problem("scaled", 1)
    assert Regression(lambda model: scale).bounded_sum(model, batch, torch.arange(1)).norm() <= 1


def coverage(evaluation, rows_each, deviation, claimed=None, told=True, trials=50):
    """How often each interval holds the population's value. A unit's rows are copies."""
    model, (x, y) = problem("two", 20000)
    evaluation.row_values = lambda model, batch: torch.stack([batch[0][:, 1] - batch[0][:, 0], batch[1]], 1).numpy()
    truth, hits = evaluation.exact(model, (x, y))["metrics"], Counter()
    units = torch.arange(300).repeat_interleave(rows_each)
    for _ in range(trials):
        rows = torch.randint(len(y), (300,))[units]
        found = released(evaluation, model, (x[rows], y[rows]), deviation, units if told else None, claimed)
        hits.update({name: int(low <= truth[name] <= high) for name, (low, high) in found["intervals"].items()})
    return {name: hits[name] / trials for name in truth}


def test_intervals_cover_the_truth_but_not_if_the_noise_is_ignored():
    assert min(coverage(TwoClasses(), 1, 3.73).values()) >= 0.88
    assert coverage(TwoClasses(), 1, 3.73, claimed=0, trials=25)["auroc"] < 0.8


def test_intervals_cover_the_truth_but_not_if_clustering_is_ignored():
    assert min(coverage(TwoClasses(5), 5, 0.5).values()) >= 0.88
    assert coverage(TwoClasses(), 5, 0.5, told=False, trials=25)["auroc"] < 0.8


def test_rows_count_and_not_people():
    labels = torch.tensor([0] * 400 + [1] * 400)
    units = torch.cat([torch.arange(400), 400 + torch.arange(400) // 4])
    found = released(TwoClasses(5), identity(1), (torch.zeros(800, 1), labels), 0, units)
    assert found["metrics"]["true_rate"] == pytest.approx(0.5) and found["units"] == 500


def test_cancelling_weights_cannot_make_a_row_depend_on_the_others():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(67, 37), nn.GELU(), nn.Linear(37, 2)), torch.rand(300, 67)
    x[:, 50] = x[:, 3]
    model[0].weight.data[:, 3], model[0].weight.data[:, 50] = 2.0**24, -(2.0**24)
    values = RowValues(lambda model, batch: model(batch[0]), 2)
    whole = values(model, (x,))
    assert values.shape_for(model, (x,))[0] > 1
    assert all(np.array_equal(values(model, (x[:size],)), whole[:size]) for size in (1, 2, 3, 17, 257, 299))
    assert abs(model(x[:1]).double() - model.double()(x[:1].double())).max() > 1e-3  # rounding shows


class Mixing(nn.Linear):
    def __init__(self, mix):
        super().__init__(3, 2)
        self.mix, self.seen = mix, []

    def forward(self, x):
        return super().forward(self.mix(self, x))


MIXES = {
    "mean": lambda self, x: x - x.mean(0) / 2,
    "roll": lambda self, x: x.roll(1, 0),
    "running": lambda self, x: x.cumsum(0),
    "rare": lambda self, x: x * 0 if x.max() > 2 else x,
    "memory": lambda self, x: self.seen.append(x) or x * len(self.seen),
}


@pytest.mark.parametrize("mix", MIXES)
def test_a_model_that_mixes_rows_runs_each_alone(mix):
    torch.manual_seed(0)
    model, x = Mixing(MIXES[mix]), torch.randn(12, 3)
    x[-1] = 5
    found = RowValues(lambda model, batch: model(batch[0]), 2)(model, (x,))
    assert not model.seen
    for row, values in zip(x, found, strict=True):
        model.seen.clear()
        assert np.array_equal(model(row[None].clone()).detach()[0], values)
    assert not np.allclose(model(x).detach(), found)


def test_a_row_that_makes_the_model_fail_is_left_out_alone(caplog):
    model, tokens = nn.Embedding(5, 2), torch.tensor([0, 1, 7, 4])
    found = RowValues(lambda model, batch: model(batch[0]), 2)(model, (tokens,))
    assert np.isnan(found[2]).all() and np.array_equal(found[[0, 1, 3]], model.weight.detach()[[0, 1, 4]])
    assert "left out" in caplog.text


def test_a_task_that_declares_nothing_gets_its_loss():
    model, batch = problem("many", 500)
    task = Task.from_datasets(model, [TensorDataset(*batch)], F.cross_entropy, metrics={"auc": oracle.roc_auc_score})
    found = released(evaluation_for(task.score), model, batch, 0)
    assert found["metrics"] == pytest.approx({"loss": float(F.cross_entropy(*batch))})


def test_log_perplexity_becomes_perplexity():
    evaluation = MeanScores(lambda model, batch: {"log_perplexity": model(batch[0])[:, 0]}, ["log_perplexity"])
    found = released(evaluation, identity(1), (torch.tensor([[1.0], [3.0]]),), 0)
    assert found["metrics"] == pytest.approx({"perplexity": np.exp(2)})


@pytest.mark.parametrize("declared", [{"bound": 0.5}, {"names": ()}, {"classes": 0}])
def test_a_bad_declaration_is_refused(declared):
    with pytest.raises(FedsketchError, match="evaluation"):
        evaluation_for(score, **declared)
