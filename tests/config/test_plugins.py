"""Methods and optimizers from outside: what they see, who loads them, and the examples."""

import inspect
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from examples.adabelief import AdaBelief
from examples.one_bit import OneBit
from examples.scaled_sign import ScaledSign
from fedsketch import FedsketchError, Task
from fedsketch.cli import main
from fedsketch.config.nodes import NodeConfig
from fedsketch.config.preparation import prepare
from fedsketch.engines.node import Node
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.methods import Method, WorkerMethod
from fedsketch.methods.fresh import Fresh
from fedsketch.optim import Optimizer
from fedsketch.settings import parse
from tests.small_runs import CLIENTS, EACH, LOSS, USUAL, datasets, flat, network, trained

NOISY = {"noise_multiplier": 2, "repeatable_noise": True}
SIGN, ONE_BIT, BELIEF = "examples.scaled_sign:ScaledSign", "examples.one_bit:OneBit", "examples.adabelief:AdaBelief"


class TakesSign:
    normalises = True

    def upload(self, gradient, round, state):
        return {"table": gradient.sign()}


class Sign(TakesSign, WorkerMethod):
    pass


@pytest.fixture
def messages(monkeypatch):
    """All that clients are sent, and all that they reply."""
    found, handle = [], Clients.handle

    def recording(self, data):
        replies = list(handle(self, data))
        found.extend([data, *replies])
        return iter(replies)

    monkeypatch.setattr(Clients, "handle", recording)
    return found


@pytest.mark.parametrize("base", [Method, Fresh])
def test_a_method_that_takes_a_sign_before_the_noise_is_refused(tmp_path, base):
    with pytest.raises(FedsketchError, match=r"defines upload.*derive it from fedsketch\.methods\.WorkerMethod"):
        trained(tmp_path, method=type("Early", (TakesSign, base), {}))


@pytest.mark.parametrize("noise", ["server", "shared"])
@pytest.mark.parametrize("unit", [{}, {"unit": "client", "batch_size": None}])
def test_a_worker_method_is_refused_unless_each_client_adds_the_whole_noise(tmp_path, noise, unit):
    with pytest.raises(FedsketchError, match=f"{noise} noise cannot be accounted.*use --noise worker"):
        trained(tmp_path, method=Sign, noise=noise, **NOISY, **unit)


@pytest.mark.parametrize(("bits", "one"), [(32, 1), (8, 127)])
def test_a_worker_method_gets_worker_noise_and_makes_the_upload(tmp_path, messages, bits, one):
    _, summary = trained(tmp_path, method=Sign, bits=bits, **NOISY)
    uploads = [wire.decode(data).tensors["table"] for data in messages if wire.kind_of(data) == wire.Kind.UPLOAD]
    assert summary["noise"] == "worker" and len(uploads) == CLIENTS * USUAL["rounds"]
    assert torch.cat(uploads).unique().tolist() == [-one, one]


def test_a_method_need_not_know_of_the_adaptive_clip_norms_count(tmp_path):
    assert trained(tmp_path, method=ScaledSign, clip_quantile=0.5, **NOISY)[1]["updates"] == USUAL["rounds"]


class Asking(WorkerMethod):
    """It uses every hook."""

    def upload(self, gradient, round, state):
        state["last"] = gradient.clone()
        return {"table": gradient}

    def request(self, mean, round):
        return torch.arange(200)

    def answer(self, index, state):
        return state["last"][index]


class Descent(Optimizer):
    def step(self, weights, gradient, lr, state):
        weights -= lr * gradient


def spy_on(base, seen):
    """A subclass that notes each tensor that any of its functions is given, the private ones included."""

    def noting(name):
        def hook(self, *arguments, **keywords):
            for given in (*arguments, *keywords.values()):
                values = [given[key] for key in sorted(given)] if isinstance(given, dict) else [given]
                seen.extend((name, x.double().clone()) for x in values if isinstance(x, torch.Tensor))
            return getattr(base, name)(self, *arguments, **keywords)

        return hook

    names = [name for name, _ in inspect.getmembers(base, inspect.isfunction) if not name.startswith("__")]
    return type("Spy", (base,), {name: noting(name) for name in names})


def hooks_by_noise(folder, base, settings):
    """The hooks that got a value which depends on the data: those where it had its noise, and those where it had not.

    Two runs have the same data and differ in their noise alone. A third has other data.
    """
    runs, deviation = [[], [], []], 2 / (CLIENTS * EACH)  # of the noise in the mean, which is the least of any value
    for number, seen in enumerate(runs):
        plugins = {"method": spy_on(base, seen), "optimizer": spy_on(Descent, seen)}
        trained(folder / str(number), number // 2, rounds=2, lr=1, clip_norm=1, **plugins, **settings)
    noisy, bare = set(), set()
    for (name, first), (_, again), (_, other) in zip(*runs, strict=True):
        if not first.equal(other):
            (noisy if (first - again).std() > deviation else bare).add(name)
    return noisy, bare


@pytest.mark.parametrize(
    ("base", "settings", "hooks"),
    [
        (Method, {"noise": "server", "bits": 8}, ()),
        (Method, {"noise": "worker"}, ()),
        (Method, {"noise": "shared", "quorum": 1}, ()),
        (Asking, {}, ("upload", "decode", "request", "answer", "reset_error")),
        (Asking, {"unit": "client", "batch_size": None, "bits": 8}, ("upload", "answer")),
    ],
)
def test_no_hook_gets_a_value_without_its_noise(tmp_path, base, settings, hooks):
    noisy, bare = hooks_by_noise(tmp_path, base, {"noise_multiplier": 2, "compression": 2, **settings})
    assert not bare and noisy >= {"broadcast", "estimate", "step", *hooks}


def test_a_hook_that_comes_before_the_noise_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("fedsketch.privacy.mechanisms.base.add_noise", lambda values, *_: values)
    noisy, bare = hooks_by_noise(tmp_path, Asking, {"noise_multiplier": 2})
    assert not noisy and bare >= {"upload", "answer", "broadcast", "step"}


class Renamed(Fresh):
    pass


@pytest.mark.parametrize("settings", [{}, {"compression": 4}, {"compression": 2, "top_k": 20}])
def test_fresh_under_another_name_sends_the_same_messages(tmp_path, messages, settings):
    sent = []
    for method in ("fresh", Renamed):
        trained(tmp_path / str(len(sent)), method=method, **NOISY, **settings)
        sent.append([data for data in messages if wire.kind_of(data) != wire.Kind.START])  # that one holds the name
        messages.clear()
    assert sent[0] == sent[1] and len(sent[0]) > CLIENTS * USUAL["rounds"]


@pytest.mark.parametrize(("setting", "name"), [("method", SIGN), ("optimizer", BELIEF)])
def test_a_node_imports_only_what_its_operator_names(tmp_path, monkeypatch, setting, name):
    task, module = Task.from_datasets(network(), datasets(), LOSS), name.partition(":")[0]
    start = prepare(parse(USUAL | NOISY | {setting: name, "out": tmp_path}), "local", task).server.start()
    monkeypatch.delitem(sys.modules, module)
    monkeypatch.setattr(module, None)  # which the next import would replace for good

    def refusal(own):
        (hello,) = Node(NodeConfig(0, CLIENTS, parse(own), task)).answer([start])
        return wire.unpack_bytes(wire.decode(hello).tensors["refusal"]).decode()

    for own in ({}, {setting: f"{module}:Other"}):
        assert refusal(own) == f"the server asks for {setting} {name}, which this node's own settings do not name"
        assert module not in sys.modules
    assert not refusal({setting: name}) and module in sys.modules


def test_a_name_a_class_and_an_object_give_the_same_run(tmp_path):
    forms = [(SIGN, BELIEF), (ScaledSign, AdaBelief), (ScaledSign(), AdaBelief())]
    runs = [trained(tmp_path / str(n), method=m, optimizer=o, **NOISY) for n, (m, o) in enumerate(forms)]
    for weights, summary in runs:
        assert weights.equal(runs[0][0]) and (summary["method"], summary["settings"]["optimizer"]) == (SIGN, BELIEF)


@dataclass
class Scaled(Method):
    factor: float

    def estimate(self, broadcast, round):
        return self.factor * super().estimate(broadcast, round)


def test_a_run_goes_on_only_with_an_object_of_the_same_arguments(tmp_path):
    whole, summary = trained(tmp_path / "whole", method=Scaled(0.5), **NOISY)
    assert summary["method"] == f"{__name__}:Scaled(factor=0.5)"
    trained(tmp_path / "parts", method=Scaled(0.5), stop_after=1, **NOISY)
    with pytest.raises(FedsketchError, match=r"cannot go on with .*Scaled\(factor=2\)"):
        trained(tmp_path / "parts", method=Scaled(2), resume=True, **NOISY)
    with pytest.raises(FedsketchError, match="pass that object from Python"):
        trained(tmp_path / "parts", resume=True, **NOISY)
    assert trained(tmp_path / "parts", method=Scaled(0.5), resume=True, **NOISY)[0].equal(whole)


def on_flower(out, of_server, of_nodes, node_config):
    """Each message meets a new node, which has only what the last one stored."""
    app = pytest.importorskip("flwr.app")
    from fedsketch.engines.flower import SketchStrategy, respond_with
    from tests.release.flower import grid_of

    def respond(message, context):
        data = datasets()[context.node_config["partition-id"]]
        return respond_with(message, context, network(), data, LOSS, **of_nodes)

    model, settings = network(), {name: x for name, x in (USUAL | NOISY).items() if name != "rounds"}
    strategy = SketchStrategy(model, clients=CLIENTS, examples=CLIENTS * EACH, out=out, **settings, **of_server)
    with grid_of(respond, [node_config] * CLIENTS) as grid:
        result = strategy.start(grid, app.ArrayRecord(model.state_dict()), USUAL["rounds"])
    model.load_state_dict(result.arrays.to_torch_state_dict())
    return flat(model)


def test_an_app_on_flower_takes_objects_and_its_nodes_must_name_the_same(tmp_path):
    plugins = {"method": ScaledSign, "optimizer": AdaBelief(beta1=0.5), "lr": 0.05}
    weights = on_flower(tmp_path / "flower", plugins, {"optimizer": AdaBelief(beta1=0.5)}, {"method": SIGN})
    torch.testing.assert_close(weights, trained(tmp_path / "local", **plugins, **NOISY)[0])
    with pytest.raises(FedsketchError, match=r"asks for optimizer .*AdaBelief\(beta1=0\.5\), which this node"):
        on_flower(tmp_path / "refused", plugins, {"method": ScaledSign, "optimizer": AdaBelief}, {})


@pytest.mark.parametrize(("method", "optimizer"), [(ONE_BIT, BELIEF), (SIGN, "sgd")])
def test_the_examples_learn_with_the_bytes_that_plan_foresees(tmp_path, capsys, method, optimizer):
    flags = ["--method", method, "--optimizer", optimizer, "--clients=2", "--rounds=20", "--noise-multiplier=2"]
    assert main(["plan", *flags, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert main(["run", *flags, "--repeatable-noise", "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["accuracy"] > 0.75 and summary["download_bytes"] < 4 * plan["parameters"] / 20
    assert all(plan[key] == summary[key] for key in ("noise", "upload_bytes", "download_bytes"))


def test_the_examples_are_short():
    for example in (OneBit, ScaledSign, AdaBelief):
        assert len(Path(inspect.getfile(example)).read_text().splitlines()) < 50


def test_the_audit_takes_plugins(capsys, monkeypatch):
    monkeypatch.setattr("fedsketch.commands.audit._probe", lambda *_: [])  # these cost seconds
    flags = ["--method", SIGN, "--optimizer", BELIEF, "--clients=2", "--noise-multiplier=2"]
    assert main(["audit", *flags, "--trials=10", "--most-rounds=1"]) == 0
    assert f"Auditing method {SIGN} with worker noise" in " ".join(capsys.readouterr().out.split())
