"""Task.from_datasets, and tasks that users import."""

import sys
from collections.abc import Sequence

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import fedsketch
from fedsketch import Clipper, FedsketchError, Task

pytestmark = pytest.mark.filterwarnings("error:.*pass of its own")
WEIGHTS = torch.tensor([0.5, 2.0, 4.0])


def rows(size=6):
    return TensorDataset(torch.randn(size, 4), torch.arange(size) % 3)


def task_of(datasets, loss_fn=F.cross_entropy, **options):
    return Task.from_datasets(nn.Linear(4, 3), datasets, loss_fn, **options)


@pytest.mark.parametrize(
    ("loss_fn", "factors"),
    [
        (nn.CrossEntropyLoss(), [1, 1, 1]),
        (F.cross_entropy, [1, 1, 1]),
        (lambda y, t: -y.log_softmax(1).gather(1, t[:, None]).sum() / len(t), [1, 1, 1]),
        (nn.CrossEntropyLoss(WEIGHTS), WEIGHTS),
        (nn.CrossEntropyLoss(WEIGHTS, reduction="sum"), WEIGHTS),
        (lambda y, t: F.cross_entropy(y, t, WEIGHTS), WEIGHTS),
        (lambda y, t: nn.NLLLoss(WEIGHTS, ignore_index=0)(y.log_softmax(1), t), [0, 2, 4]),
        (nn.CrossEntropyLoss(ignore_index=1), [1, 0, 1]),
    ],
)
def test_a_loss_is_taken_for_each_example_with_its_class_weight(loss_fn, factors):
    task = task_of([rows()], loss_fn)
    model, (x, y) = task.build_model(), task.client_data(0)
    grads = Clipper(model, task.loss, 1.0).per_example_grads((x, y))
    expected = (model(x).softmax(1) - F.one_hot(y)) * torch.as_tensor(factors)[y, None]
    torch.testing.assert_close(grads["bias"], expected)
    assert Clipper(model, task.loss, 1.0)((x, y)).table.isfinite().all()
    assert getattr(loss_fn, "reduction", "") != "none"


@pytest.mark.parametrize("loss_fn", [nn.CrossEntropyLoss(), lambda y, t: F.cross_entropy(y, t)])
def test_padding_is_left_out_of_each_examples_own_mean(loss_fn):
    logits, targets = torch.randn(3, 5, 4), torch.tensor([[1, 2, 3, 4], [1, -100, -100, -100], [-100] * 4])
    losses = task_of([rows()], loss_fn).loss(nn.Identity(), (logits, targets))
    alone = [F.cross_entropy(logits[i : i + 1], targets[i : i + 1]) for i in range(2)]
    torch.testing.assert_close(losses, torch.tensor([*alone, 0]))


def test_a_column_of_outputs_is_not_broadcast_over_a_row_of_targets():
    task, x, y = task_of([rows()], nn.MSELoss()), torch.randn(5, 1), torch.randn(5)
    torch.testing.assert_close(task.loss(nn.Identity(), (x, y)), (x[:, 0] - y) ** 2)
    with pytest.raises(FedsketchError, match="one shape"):
        task.loss(nn.Identity(), (torch.randn(5, 5), y))


def test_a_model_may_have_several_inputs_and_outputs():
    items = [{"a": [1.0 * i], "b": [2.0], "label": 1.0} for i in range(3)]
    task = task_of([items], lambda outputs, t: (outputs[0] * outputs[1]["b"] - t) ** 2)
    assert task.loss(lambda b, a: (a, {"b": b}), task.client_data(0)).tolist() == [1, 1, 9]


def test_metrics_may_be_for_each_example_or_a_mean():
    metrics = {"each": lambda y, t: y.argmax(1) == t, "mean": lambda y, t: (y.argmax(1) == t).float().mean().item()}
    task = task_of([rows()], test_dataset=rows(30), metrics=metrics)
    scores = task.score(task.build_model(), task.test_data)
    assert {name: x.shape for name, x in scores.items()} == dict.fromkeys(["each", "mean", "loss"], (30,))
    assert 0 < scores["each"].mean() == pytest.approx(scores["mean"].mean().item())


def test_every_kind_of_data_set_gives_the_same_batch():
    whole = rows()
    x, y = whole[[4, 1]]
    pairs = [(x[i].double().numpy(), np.int64(y[i])) for i in range(2)]
    task = task_of([[], Subset(whole, [4, 1]), pairs, [(x[i].tolist(), int(y[i])) for i in range(2)], [whole[4]]])
    assert (task.clients, task.train_size) == (5, 7)
    for client, size in enumerate([0, 2, 2, 2, 1]):
        torch.testing.assert_close(task.client_data(client), (x[:size], y[:size]))


def test_only_the_client_that_is_asked_for_is_read():
    asked = []

    class Population(Sequence):
        def __len__(self):
            return 10**8

        def __getitem__(self, client):
            asked.append(client)
            return rows(2)

    task = task_of(Population(), examples=2 * 10**8)
    assert len(task.client_data(77)[0]) == 2 and asked == [77]


def test_names_do_not_depend_on_order_and_the_model_is_copied():
    task = task_of({"south": rows(2), "north": rows(5)})
    assert [(task.client_name(i), len(task.client_data(i)[0])) for i in range(2)] == [("north", 5), ("south", 2)]
    task.build_model().weight.data.zero_()
    assert task.build_model().weight.any()


@pytest.mark.parametrize(
    ("datasets", "words"),
    [
        (rows(), "for each client"),
        ([DataLoader(rows())], "pass its .dataset"),
        ([torch.zeros(3, 4)], "TensorDataset"),
        ([[("text", 1)]], "holds a str"),
        ([[([1.0], 1), ([1.0, 2.0], 1)]], "same shape"),
        ([[{"x": 1.0, "y": 1}]], "one of the columns"),
        ([TensorDataset(torch.zeros(3))], r"\(input, target\)"),
        ([], "needs clients"),
    ],
)
def test_a_mistake_is_named(datasets, words):
    with pytest.raises(FedsketchError, match=words):
        task_of(datasets).client_data(0)


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "my_tasks.py").write_text(
        "import torch, fedsketch\n"
        "def Make(clients, seed):\n"
        "    data = [[([1.0 * seed], 0.0)]] * clients\n"
        "    return fedsketch.Task.from_datasets(torch.nn.Linear(1, 1), data, torch.nn.MSELoss())\n"
        "def fixed(): return Make(3, 0)\n"
        "def stored(data_dir): return Make(len(data_dir.name), 0)\n"
        "def nothing(): pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_tasks", None)


def test_an_imported_function_gets_the_settings_that_it_names(module):
    task = fedsketch.load_task("my_tasks:Make", clients=5, seed=7)
    assert task.clients == 5 and task.client_data(4)[0].item() == 7
    assert fedsketch.load_task("my_tasks:Make").clients == 8
    assert fedsketch.load_task("my_tasks:stored", data_dir="four").clients == 4


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("my_tasks:fixed", {"clients": 4}, "gives 3"),
        ("my_tasks:fixed", {"data_dir": "x"}, "no argument data_dir"),
        ("my_tasks:fixed", {"partition": "classes"}, "partition has no effect"),
        ("my_tasks:stored", {}, "needs --data-dir"),
        ("my_tasks:nothing", {}, "must return a fedsketch.Task"),
        ("my_tasks:absent", {}, "no function absent"),
        ("my_tasks.py:fixed", {}, "no .py"),
        ("no_such_module:f", {}, "cannot import"),
        ("digit", {}, "use digits"),
        ("digits", {"label": "x"}, "label has no effect"),
        ("digits", {"partition": "random"}, "no partition random"),
        ("digits", {"examples": 9}, "has 1437"),
    ],
)
def test_a_task_that_cannot_be_loaded_says_why(module, name, settings, words):
    with pytest.raises(FedsketchError, match=words):
        fedsketch.load_task(name, **settings)
