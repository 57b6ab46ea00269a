"""Users' metrics, over a test set that takes several passes."""

import dataclasses
from functools import partial

import pytest
import torch
from sklearn.metrics import average_precision_score, r2_score, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import fedsketch
from fedsketch import FedsketchError, Task
from fedsketch.cli import main
from fedsketch.problem import metrics as accumulators
from fedsketch.problem import scorer
from fedsketch.problem.scoring import mean_scores

# Sorted by label, so the first passes hold one class. The last holds one row.
X = torch.randn(3001, 3, generator=torch.Generator().manual_seed(0))
Y = (torch.arange(3001) >= 2800).float()
X[:, 0] += Y
DATA = TensorDataset(X, Y)


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


class Largest:
    """The interface of torchmetrics, without its classes."""

    def reset(self):
        self.value, self.rows = -torch.inf, []

    def update(self, outputs, targets):
        self.value = max(self.value, outputs.max().item())
        self.rows.append(len(targets))

    def compute(self):
        return self.value


def task_with(metrics):
    return Task.from_datasets(Squeezing(3, 1), [DATA], nn.BCEWithLogitsLoss(), DATA, metrics)


def scored(metrics):
    task = task_with(metrics)
    model = task.build_model()
    return mean_scores(task, model), model(X).detach()


def make():
    return task_with({"auroc": roc_auc_score})


@pytest.mark.filterwarnings("error")
def test_a_function_that_gives_one_number_sees_the_whole_test_set():
    scores, outputs = scored(
        {"auprc": lambda o, t: average_precision_score(t, o), "auroc": roc_auc_score, "r2": partial(r2_score)}
    )
    assert list(scores) == ["auprc", "auroc", "r2", "loss"]
    expected = [function(Y, outputs) for function in (average_precision_score, roc_auc_score, r2_score)]
    assert list(scores.values())[:3] == pytest.approx(expected, rel=1e-5)


def test_torchmetrics_functions_objects_and_collections_agree_with_scikit_learn():
    from torchmetrics import MetricCollection
    from torchmetrics.classification import BinaryAUROC
    from torchmetrics.functional.classification import binary_auroc

    used = BinaryAUROC()
    used.update(torch.rand(500), torch.randint(2, (500,)))
    for metrics in ({"a": used}, MetricCollection({"a": used}), {"a": lambda o, t: binary_auroc(o, t.long())}):
        data = TensorDataset(X[1:], Y[1:].long())
        task = Task.from_datasets(Squeezing(3, 1), [data], nn.BCEWithLogitsLoss(), data, metrics)
        model = task.build_model()
        assert mean_scores(task, model)["a"] == pytest.approx(roc_auc_score(Y[1:], model(X[1:]).detach()), abs=1e-5)


def test_values_for_each_example_and_means_of_a_batch_give_the_mean():
    scores, outputs = scored({"each": lambda o, t: (o > 0) == t, "mean": lambda o, t: ((o > 0) == t).float().mean()})
    assert scores["each"] == pytest.approx(scores["mean"]) == ((outputs > 0) == Y).float().mean().item()
    assert scores["loss"] == pytest.approx(nn.BCEWithLogitsLoss()(outputs, Y).item())


def test_outputs_of_several_parts_are_joined():
    class Parts(nn.Linear):
        def forward(self, x):
            return super().forward(x), {"first": x[:, 0]}

    metrics = {"median": lambda outputs, targets: outputs[1]["first"].median()}
    task = Task.from_datasets(Parts(3, 1), [DATA], lambda outputs, targets: outputs[0], DATA, metrics)
    assert mean_scores(task, task.build_model())["median"] == X[:, 0].median()


def test_large_outputs_take_small_passes_and_a_function_is_never_given_too_many(monkeypatch):
    monkeypatch.setattr(scorer, "_MOST_BYTES", 4 * 100)
    monkeypatch.setattr(accumulators, "_MOST_HELD_BYTES", 8 * 1200)
    largest, sizes = Largest(), []
    metrics = {"largest": largest, "each": lambda o, t: o, "mean": lambda o, t: sizes.append(len(t)) or o.mean()}
    with pytest.warns(UserWarning, match="metric 'mean' is averaged over parts") as caught:
        scores, outputs = scored(metrics)
    assert len(caught) == 1 and max(largest.rows) == 100 and sizes[1:] == [1200, 1200, 601]
    assert scores["largest"] == pytest.approx(outputs.max().item())
    assert [scores["each"], scores["mean"]] == pytest.approx([outputs.mean().item()] * 2, rel=1e-5)


def test_a_task_whose_score_is_replaced_is_scored_by_the_new_one():
    task = dataclasses.replace(make(), score=lambda model, batch: {"label": batch[1]})
    assert mean_scores(task, task.build_model()) == {"label": pytest.approx(201 / 3001)}


def test_a_run_and_evaluate_give_the_true_figure_and_show_a_metric_no_sample(tmp_path, capsys):
    sizes, model = set(), Squeezing(3, 1)
    metrics = {"auroc": lambda o, t: sizes.add(len(t)) or roc_auc_score(t, o)}
    summary = fedsketch.train(
        model, [DATA], nn.BCEWithLogitsLoss(), test_dataset=DATA, metrics=metrics, rounds=2, lr=1e-9, out=tmp_path,
        privacy=False, clip_norm=1e-5, compression=1, quiet=True,
    )  # fmt: skip
    assert summary["metrics"]["auroc"] == pytest.approx(roc_auc_score(Y, model(X).detach()))
    assert sizes == {4, 3001}  # the check for learning takes the loss of 251 rows
    assert main(["evaluate", str(tmp_path), "--task", "tests.problem.test_metrics:make"]) == 0
    assert capsys.readouterr().out.startswith(f"auroc {summary['metrics']['auroc']:.6g}\n")


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ([roc_auc_score], "a dict from names"),
        ({"a": Largest}, "a dict from names"),
        ({"a": lambda o, t: {"b": 1}}, "must give numbers, not a dict"),
        ({"a": lambda o, t: torch.zeros(2)}, r"one for each example, not \(2,\)"),
        ({"a": type("Two", (Largest,), {"compute": lambda _: [1, 2]})()}, r"compute one number, not \(2,\)"),
    ],
)
def test_what_is_no_metric_is_refused(metrics, words):
    with pytest.raises(FedsketchError, match=words):
        scored(metrics)
