"""A mistake in a plug-in is named before a run begins."""

import pytest
import torch

from fedsketch import FedsketchError
from fedsketch.methods import Method, WorkerMethod
from fedsketch.optim import Optimizer
from tests.small_runs import trained


def method(**hooks):
    return {"method": type("Mine", (Method,), hooks)}


def worker(**hooks):
    return {"method": type("Mine", (WorkerMethod,), {"upload": lambda _, x, round, state: {"table": x}} | hooks)}


def optimizer(step):
    return {"optimizer": type("Mine", (Optimizer,), {"step": lambda _, w, g, lr, state: step(w, g, state)})}


def keeping(value):
    return lambda _, x, round, state: state.update(kept=value(x)) or {"table": x}


MISTAKES = [
    ({"method": "nowhere.at_all:Mine"}, "cannot import nowhere.at_all"),
    ({"method": "examples/one_bit.py:OneBit"}, "not of the form package.module:class"),
    ({"method": "examples.one_bit:TwoBits"}, "has no class TwoBits"),
    ({"method": "examples.adabelief:AdaBelief"}, "must be a subclass of fedsketch.methods.Method"),
    ({"method": torch.sign}, "method sign must be a subclass"),
    ({"optimizer": torch.optim.Adam}, "Adam must be a subclass of fedsketch.optim.Optimizer"),
    ({"method": WorkerMethod}, "must define upload"),
    ({"optimizer": Optimizer}, "must define step"),
    (method(__init__=lambda _, k: None), "with no arguments.*'k'"),
    (method(takes={"epsilon": 100}), "takes of method .* must map some of these"),
    (worker() | {"unsketched": "*.bias"}, "unsketched has no effect"),
    (method(hash_seed=lambda *_: 0.5), "Mine.hash_seed must return an int, not float"),
    (method(broadcast=lambda _, mean, *rest: mean["table"]), r"Mine.broadcast must return a dict .* not float32 \("),
    (method(broadcast=lambda _, mean, *rest: mean | {"k": 3}), "dict of tensors by name, not {'k': int"),
    (method(broadcast=lambda _, mean, *rest: {"other": mean["table"]}), "estimate failed .* KeyError: 'table'"),
    (method(broadcast=lambda _, mean: mean), "broadcast failed on made-up values: TypeError"),
    (method(estimate=lambda *_: 1 / 0), r"at test_plugin_checks.py:\d+: ZeroDivisionError"),
    (method(estimate=lambda *_: torch.ones(1)), r"float tensor of shape \(554,\), not float32 \(1,\)"),
    (method(estimate=lambda *_: torch.ones(554).char()), "not int8"),
    (method(estimate=lambda *_: torch.randn(554)), "estimate gives another result when it is called again"),
    (worker(upload=lambda _, x, *rest: {"table": x[x > 0]}), "upload must always have one form"),
    (worker(upload=lambda _, x, *rest: {"table": x, "count": x[:1]}), "reserved name 'count'"),
    (worker(upload=lambda _, x, *rest: {"table": x, "norm": x.norm()}), "'norm' without a dimension"),
    (worker(upload=keeping(lambda x: 1)), "upload must keep only tensors in its state"),
    (worker(upload=keeping(lambda x: x.repeat(5))), "keeps over 4 models' bytes"),
    (worker(decode=lambda _, x: {"table": x["table"][x["table"] > 0]}), "decode must always return one form"),
    (worker(request=lambda *_: torch.tensor([2, 1])), "ascending integers below 554"),
    (worker(request=lambda *_: torch.tensor([1, 2])), "answer failed"),
    (optimizer(lambda w, g, state: w - g), "must change the weights in place"),
    (optimizer(lambda w, g, state: w.sub_(g.mul_(2))), "changes the gradient"),
    (optimizer(lambda w, g, state: state.update(steps=1)), "only tensors in its state, not {'steps': int}"),
    (optimizer(lambda w, g, state: state.update(last=g)), "keeps 'last' in memory .* keep a clone"),
    (optimizer(lambda w, g, state: w.sub_(torch.randn_like(g))), "step gives another result"),
]


@pytest.mark.parametrize(("given", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, given, words):
    with pytest.raises(FedsketchError, match=words):
        trained(tmp_path / "out", privacy=False, **given)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("given", [method(), worker(upload=keeping(torch.clone)), optimizer(lambda w, g, _: w.sub_(g))])
def test_the_same_without_a_mistake_runs(tmp_path, given):
    assert trained(tmp_path, privacy=False, **given)[1]["updates"] == 3


def test_an_error_keeps_its_cause(tmp_path):
    with pytest.raises(FedsketchError) as caught:
        trained(tmp_path, privacy=False, **method(estimate=lambda *_: 1 / 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
