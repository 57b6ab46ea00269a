"""Adam and Yogi through whole runs: against their originals, and with nodes that come and go."""

from unittest import mock

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedsketch import FedsketchError, Task
from fedsketch.config.nodes import NodeConfig
from fedsketch.config.preparation import prepare
from fedsketch.engines.node import Node
from fedsketch.federation.hub import Done, Hub, Link
from fedsketch.optim import Adam, Yogi
from fedsketch.settings import parse
from tests.small_runs import CLIENTS, LOSS, USUAL, datasets, flat, network, trained

EXACT = {"method": "none", "privacy": False, "rounds": 12, "lr": 0.02}
NOISY = {"noise_multiplier": 2, "repeatable_noise": True, "compression": 2, "rounds": 8}


def mean_loss(model):
    return sum(LOSS(model(x.double()), y) for x, y in (data.tensors for data in datasets())) / CLIENTS


def close(weights, expected):
    return torch.allclose(weights.double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("given", [{}, {"beta1": 0.5, "beta2": 0.9, "tau": 0.01, "weight_decay": 0.5}])
def test_adam_is_torchs(tmp_path, given):
    model, betas = network().double(), (given.get("beta1", 0.9), given.get("beta2", 0.999))
    original = torch.optim.AdamW if given else torch.optim.Adam
    optimizer = original(model.parameters(), EXACT["lr"], betas, given.get("tau", 1e-8), given.get("weight_decay", 0))
    for _ in range(EXACT["rounds"]):
        optimizer.zero_grad()
        mean_loss(model).backward()
        optimizer.step()
    assert close(trained(tmp_path / "adam", optimizer="adam", **EXACT, **given)[0], flat(model))
    assert not close(trained(tmp_path / "yogi", optimizer="yogi", **EXACT, **given)[0], flat(model))


def by_fedyogi(beta1, beta2, tau):
    """Each client takes one step of size 1, so that Flower's mean update is minus the mean gradient."""
    app, strategies = pytest.importorskip("flwr.app"), pytest.importorskip("flwr.serverapp.strategy")
    from flwr.supercore.task_identity import TaskIdentity

    strategy, model = strategies.FedYogi(eta=EXACT["lr"], beta_1=beta1, beta_2=beta2, tau=tau), network().double()

    def reply(x, y):
        gradient = parameters_to_vector(torch.autograd.grad(LOSS(model(x.double()), y), list(model.parameters())))
        arrays, count = app.ArrayRecord({"w": flat(model) - gradient}), app.MetricRecord({"num-examples": len(y)})
        return app.Message(app.RecordDict({"arrays": arrays, "metrics": count}), 0, "train")

    with mock.patch.multiple(TaskIdentity, _run_id=1, _node_id=1, _task_id=1):
        for round in range(1, EXACT["rounds"] + 1):
            strategy.current_arrays = {"w": flat(model).numpy()}
            arrays, _ = strategy.aggregate_train(round, [reply(*data.tensors) for data in datasets()])
            vector_to_parameters(arrays.to_torch_state_dict()["w"], model.parameters())
    return flat(model)


@pytest.mark.parametrize("given", [{"beta1": 0.9, "beta2": 0.99, "tau": 1e-3}, {"beta1": 0, "beta2": 0.5, "tau": 0.01}])
def test_yogi_is_flowers(tmp_path, given):
    expected = by_fedyogi(**given)
    assert close(trained(tmp_path / "yogi", optimizer="yogi", **EXACT, **given)[0], expected)
    assert not close(trained(tmp_path / "adam", optimizer="adam", **EXACT, **given)[0], expected)


@pytest.mark.parametrize("optimizer", ["adam", "yogi", "examples.adabelief:AdaBelief"])
def test_a_stopped_run_goes_on_with_its_moments(tmp_path, optimizer):
    whole, _ = trained(tmp_path / "whole", optimizer=optimizer, **NOISY)
    trained(tmp_path / "parts", optimizer=optimizer, stop_after=3, **NOISY)
    assert trained(tmp_path / "parts", optimizer=optimizer, resume=True, **NOISY)[0].equal(whole)


class Nodes(Link):
    """A link to the nodes that are in `online`."""

    def __init__(self):
        self.online, self._letters = {}, {}

    def nodes(self):
        return list(self.online)

    def send(self, node, letter):
        self._letters[node] = letter

    def poll(self):
        for node in list(self._letters):
            yield from ((node, reply) for reply in self.online[node].answer(self._letters.pop(node)))
            yield node, Done()


@pytest.mark.parametrize("optimizer", ["adam", "yogi"])
def test_a_node_that_joins_late_is_away_or_starts_again_gets_the_moments(tmp_path, optimizer):
    task, link = Task.from_datasets(network(), datasets(), LOSS), Nodes()
    server = prepare(
        parse(USUAL | NOISY | {"optimizer": optimizer, "rounds": 12, "out": tmp_path}), "local", task
    ).server
    first, late, again = (Node(NodeConfig(index, CLIENTS, parse({}), task)) for index in (0, 1, 1))
    hub = Hub(server, link)
    for second in (None, late, None, late, again):
        link.online = {0: first} | ({1: second} if second else {})
        for _ in range(2):
            hub.wait_for_quorum()
            outcome = hub.play_round()
        assert len(outcome.total.present) == len(link.online)
        hub.share_model()
        for replica in (node.clients.replica for node in link.online.values()):
            assert replica.weights.equal(server.replica.weights)
            torch.testing.assert_close(replica.optimizer_state, server.replica.optimizer_state, rtol=0, atol=0)
    assert server.dropped == {"repaired": 1} and server.replica.optimizer_state


@pytest.mark.parametrize(("given", "name"), [(Adam(beta1=0.5), "adam"), (Yogi(beta1=0.5), "yogi")])
def test_an_object_is_stored_as_the_settings_that_repeat_it(tmp_path, given, name):
    weights, summary = trained(tmp_path / "object", optimizer=given, **NOISY)
    assert (summary["settings"]["optimizer"], summary["settings"]["beta1"]) == (name, 0.5)
    assert trained(tmp_path / "named", optimizer=name, beta1=0.5, **NOISY)[0].equal(weights)


def test_a_setting_of_adam_is_refused_for_another_optimizer(tmp_path):
    with pytest.raises(FedsketchError, match="tau has no effect on optimizer sgd"):
        trained(tmp_path, tau=0.1)
