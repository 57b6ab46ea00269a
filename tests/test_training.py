import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedsketch
from fedsketch.cli import main


def line(count):
    x = torch.randn(count, 4)
    return TensorDataset(x, x @ torch.tensor([[1.0], [-2], [0], [0.5]]))


TEST = line(20)


@pytest.mark.parametrize("settings", [{}, {"noise": "shared"}, {"privacy": False}], ids=str)
def test_train_changes_the_model_in_place_and_reports_the_users_metrics(tmp_path, settings):
    model, test = nn.Linear(4, 1), line(100)
    metrics = {"epsilon": lambda outputs, targets: (outputs - targets).abs()}
    summary = fedsketch.train(
        model,
        [line(500) for _ in range(4)],
        nn.MSELoss(),
        test_dataset=test,
        metrics=metrics,
        rounds=60,
        out=tmp_path,
        **settings,
    )
    x, y = test.tensors
    assert summary["metrics"]["epsilon"] == pytest.approx((model(x) - y).abs().mean().item(), abs=1e-5)
    assert summary["loss"] < 0.5
    assert summary["epsilon"] == (pytest.approx(3, rel=0.01) if settings.get("privacy", True) else None)


def make():
    return fedsketch.Task.from_datasets(nn.Linear(4, 1), [line(5)], nn.MSELoss(), TEST)


def test_a_model_from_train_is_evaluated_on_a_named_task(tmp_path, capsys):
    summary = fedsketch.train(nn.Linear(4, 1), [line(50)], nn.MSELoss(), test_dataset=TEST, rounds=2, out=tmp_path)
    assert main(["evaluate", str(tmp_path)]) == 2
    assert "name its task with --task" in capsys.readouterr().err
    assert main(["evaluate", str(tmp_path), "--task", "tests.test_training:make"]) == 0
    assert capsys.readouterr().out == "".join(f"{name} {x:.6g}\n" for name, x in summary["metrics"].items())


def test_a_metric_that_pairs_different_examples_is_refused_and_nan_inputs_are_logged(tmp_path, caplog):
    x, y = line(30).tensors
    data, test = TensorDataset(x * torch.nan, y[:, 0]), TensorDataset(x, y[:, 0])
    with pytest.raises(fedsketch.FedsketchError, match=r"one for each example, not \(30, 30\)"):
        fedsketch.train(
            nn.Linear(4, 1), [data], nn.MSELoss(), test_dataset=test, metrics={"gap": torch.sub}, out=tmp_path
        )
    assert caplog.text.count("some examples add nothing") == 1


def test_train_needs_no_test_set_and_resumes(tmp_path):
    model, data = nn.Linear(4, 1), {"north": line(50), "south": line(30)}
    before = model.weight.clone()
    assert fedsketch.train(model, data, nn.MSELoss(), rounds=4, stop_after=2, out=tmp_path) == {"out": str(tmp_path)}
    assert torch.equal(model.weight, before)
    summary = fedsketch.train(model, data, nn.MSELoss(), resume=True, out=tmp_path)
    assert (summary["updates"], summary["metrics"], summary["clients"]) == (4, {}, 2)
    assert not torch.equal(model.weight, before)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"epsilom": 1}, "did you mean"),
        ({"engine": "mpi"}, "takes no engine"),
        ({"clients": 3}, "has 2 clients, not 3"),
    ],
)
def test_train_refuses_a_setting_that_cannot_apply(settings, words):
    with pytest.raises(fedsketch.FedsketchError, match=words):
        fedsketch.train(nn.Linear(4, 1), [line(5), line(5)], nn.MSELoss(), **settings)
