import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from fedsketch import FedsketchError
from fedsketch.sketchedsgd import SketchedModel, SketchedSGD, SketchedSum
from tests.methods import test_methods as dense
from tests.methods.test_methods import BIASES, TASK, K, top

X, Y = (torch.cat(parts) for parts in zip(*map(TASK.client_data, range(3)), strict=True))


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu().double()


def losses(model):
    device = next(model.parameters()).device
    return TASK.loss(model, (X.to(device), Y.to(device)))


def truncated(v, method, round):
    return dense.true_top_k(v * top(v, 2 * K), method, round)


def local_top_k_twice(v, method, round):
    merged = (v * top(v, K)).sum(0)
    used = top(merged, 3 * K) & (merged != 0)
    return v.sum(0) * used, used


def signum(v, method, round):
    return v.sign().sum(0).sign(), torch.zeros_like(v, dtype=torch.bool)


@pytest.mark.parametrize(
    ("summing", "stepping", "rule"),
    [
        ({"c": 5000}, {}, dense.true_top_k),
        ({"c": 5000}, {"p1": 2}, truncated),
        ({}, {"p2": 2}, dense.sketched_sgd),
        ({"method": "trueTopk"}, {"p2": None}, dense.true_top_k),
        ({"doTrueTopk": True}, {"accumulateError": False}, dense.true_top_k),
        ({"doLocalTopk": True}, {}, dense.local_top_k),
        ({"method": "localTopk"}, {"p2": 3}, local_top_k_twice),
        ({"doRandomK": True}, {}, dense.random_k),
        ({"method": "Pkk"}, {"p2": 2}, dense.pkk),
        ({"method": "signum"}, {"accumulateError": False}, signum),
    ],
)
def test_each_method_follows_its_dense_arithmetic(device, summing, stepping, rule):
    model = SketchedModel(TASK.build_model().to(device))
    plain = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=0.06)
    summer = SketchedSum(plain, **{"c": 20, "r": 5, "numWorkers": 3, **summing})  # before the optimizer is wrapped
    opt = SketchedSGD(plain, K, **stepping)
    weights, u, v = flat(model), 0, 0
    for round in range(5):
        opt.zero_grad()
        updated = (summer(losses(model)) / 30).backward()
        opt.step()
        u = 0.9 * u + dense.gradients(weights) + 0.02 * weights
        v = stepping.get("accumulateError", True) * v + u
        update = v.sum(0)
        update[~BIASES], used = rule(v[:, ~BIASES], summer._method(), round)
        u[:, ~BIASES] *= ~used
        v[:, ~BIASES] *= ~used
        v[:, BIASES] = 0
        weights -= 0.2 * update
        torch.testing.assert_close(flat(model), weights, atol=2e-5, rtol=1e-4)
        assert updated == update.count_nonzero()


@pytest.mark.parametrize("half", [False, True])
def test_with_nothing_left_out_it_is_sgd_with_its_groups_schedule_and_frozen_parameters(half):
    theirs = TASK.build_model()
    theirs[0].bias.requires_grad = False
    theirs.unused = nn.Parameter(torch.ones(2))
    ours = copy.deepcopy(theirs)
    optimizers = []
    for model, decay in ((theirs, 0.2), (ours, 0.1)):  # each of our two backward passes is a round, with its decay
        first = {"params": model[0].parameters(), "weight_decay": decay}
        optimizers.append(
            torch.optim.SGD([first, {"params": [*model[2].parameters(), model.unused], "lr": 0.03}], 0.01)
        )
    optimizers[1] = SketchedSGD(optimizers[1], k=1, p2=1, transferHalf=half)
    summer = SketchedSum(optimizers[1], c=4, r=3, numWorkers=4)
    optimizers[1].k = 155
    optimizers[1].load_state_dict(optimizers[1].state_dict())
    for model, opt, total in zip((theirs, ours), optimizers, (torch.sum, summer), strict=True):
        schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
        for _ in range(3):
            opt.zero_grad()
            for _ in range(2):  # gradients accumulate
                (total(losses(model)) * 0.5).backward()
            opt.step()
            schedule.step()
    error = (flat(ours) - flat(theirs)).abs().max()
    assert 2e-7 < error < 1e-4 if half else error < 2e-7


@pytest.mark.parametrize("method", ["trueTopk", "localTopk"])
def test_what_is_held_back_is_flushed(method):
    model = SketchedModel(TASK.build_model())
    opt = SketchedSGD(torch.optim.SGD(model.parameters(), lr=0.1), k=3)
    summer, before = SketchedSum(opt, 1, 1, 3, method=method), flat(model)
    assert 13 + 3 <= summer(losses(model)).backward() <= 13 + 9
    assert summer(losses(model)).backward(doAggregate=False) == 0
    assert summer(losses(model)).item() == pytest.approx(losses(model).sum().item())
    summer.backward(flushVs=True)
    opt.step()
    torch.testing.assert_close(flat(model), before - 0.3 * 30 * dense.gradients(before).sum(0), atol=1e-5, rtol=0)


def test_the_manuals_example_trains(capsys):
    page = (Path(__file__).parents[2] / "docs" / "sketchedsgd.md").read_text(encoding="utf-8")
    exec(page.split("```python")[1].split("```")[0], {})
    assert float(capsys.readouterr().out) < 0.01  # from about 5


def test_the_model_is_marked_and_otherwise_unchanged():
    inner = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2), nn.LSTM(2, 1))
    model = SketchedModel(inner, sketchParamsLargerThan=20)
    assert [name for name, p in model.named_parameters() if p.do_sketching] == ["0.weight"]
    assert SketchedModel(inner, sketchBiases=True, sketchParamsLargerThan=99).model[1].bias.do_sketching
    model.note = "kept"
    assert inner.note == "kept"
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(twin, SketchedModel)
        torch.testing.assert_close(twin.state_dict(), inner.state_dict())


@pytest.mark.parametrize(
    ("sgd", "stepping", "summing", "words"),
    [
        ({"nesterov": True, "momentum": 0.9}, {}, {}, "nesterov"),
        ({}, {"k": 151}, {}, "more than the 150"),
        ({}, {"k": 2.5}, {}, "k must be a whole number"),
        ({}, {}, {"c": 0}, "c must be"),
        ({}, {}, {"numWorkers": 0}, "numWorkers must be"),
        ({}, {}, {"method": "topk"}, "one of sketch, trueTopk"),
        ({}, {}, {"doTrueTopk": True, "doRandomK": True}, "not randomK and trueTopk"),
        ({}, {"p2": 2}, {"method": "trueTopk"}, "no second exchange"),
        ({}, {}, {"method": "Pkk"}, "needs p2"),
        ({}, {}, {"method": "signum"}, "accumulateError=False"),
        ({}, None, {}, "needs its optimizer wrapped"),
    ],
)
def test_a_bad_argument_is_named(sgd, stepping, summing, words):
    model = SketchedModel(TASK.build_model())
    opt = torch.optim.SGD(model.parameters(), lr=0.1, **sgd)
    with pytest.raises(FedsketchError, match=words):
        opt = opt if stepping is None else SketchedSGD(opt, **{"k": 3, **stepping})
        SketchedSum(opt, **{"c": 9, "r": 3, "numWorkers": 2, **summing})(losses(model)).backward()


def test_a_reduced_or_non_finite_loss_is_reported():
    model = TASK.build_model()
    summer = SketchedSum(SketchedSGD(torch.optim.SGD(model.parameters(), lr=0.1), 3, False), 9, 3, 2, method="signum")
    with pytest.raises(FedsketchError, match="reduction='none'"):
        summer(losses(model).mean())
    with pytest.raises(FedsketchError, match="not finite"):
        summer(losses(model) * torch.nan).backward()


def test_a_parameter_that_is_frozen_later_leaves_the_others_training():
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 1))
    opt = SketchedSGD(torch.optim.SGD(model.parameters(), lr=0.1), k=5)
    summer, before = SketchedSum(opt, c=10, r=3, numWorkers=2, method="trueTopk"), model[1].weight.clone()
    frozen = model[0].requires_grad_(False).weight.clone()
    summer(model(torch.randn(8, 6)) ** 2).backward()
    opt.step()
    assert torch.equal(model[0].weight, frozen)
    assert not torch.equal(model[1].weight, before)
