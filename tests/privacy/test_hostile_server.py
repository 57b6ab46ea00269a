"""A server that chooses the weights and the settings, against nodes whose data differ in one unit."""

import dataclasses
import random
from functools import partial

import pytest
import torch
from torch import nn

import fedsketch
from fedsketch.clipping.strict import refuse_broken_model
from fedsketch.config.preparation import prepare
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.worker import Operator
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.problem.task import Task
from fedsketch.settings import parse
from fedsketch.tasks import classification, language, models, networks, scatter
from tests.oracle import Wired
from tests.wiring import around_local_noise, ask, federation_on, toy_task, use_the_ordinary_clipper

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as for a model that falls back to single examples


def vectors(*shape, classes=10):
    return lambda n: (torch.randn(n, *shape), torch.randint(classes, (n,)))


def tokens(n):
    return torch.randint(128, (n, 31)), torch.randint(128, (n, 31))


# A model, its examples, and the operator's own microbatch, which keeps the larger ones quick.
BUILT_IN = {
    "digits": (models.digits_mlp, vectors(64), None),
    "mlp": (partial(models.mlp, 784, 512), vectors(1, 28, 28), 32),
    "cnn": (models.cnn, vectors(1, 28, 28), 32),
    "cnn-wide": (models.wide_cnn, vectors(1, 28, 28), 8),
    "scatter": (models.scatter_head, vectors(scatter.WIDTH), 32),
    "resnet9": (models.resnet9, vectors(3, 32, 32), 2),
    "table-linear": (partial(networks.linear, 13, 3), vectors(13, classes=3), None),
    "table-mlp": (partial(networks.mlp, 5, 2), vectors(5, classes=2), None),
    "picture-cnn": (partial(networks.cnn, 3, 4), vectors(3, 17, 15, classes=4), 16),
    "character-cnn": (partial(networks.CharacterCNN, 128), tokens, 8),
    "character-lstm": (partial(networks.CharacterLSTM, 128), tokens, 8),
}


@torch.no_grad()
def choose_weights(model, draw):
    """Large values that cancel, saturated layers and extreme scales, in any mixture."""
    for p in model.parameters():
        p.normal_(0, p[0].numel() ** -0.5)
        kind, rows = draw.choice(["plain", "plain", "cancelling", "scaled", "dead"]), p.view(len(p), -1)
        if kind == "cancelling" and rows.shape[1] > 2:
            first, second = draw.sample(range(rows.shape[1]), 2)
            rows[:, first] = 2.0 ** draw.randint(10, 30)
            rows[:, second] = -rows[:, first]
        elif kind == "scaled":
            p *= 10 ** draw.uniform(-25, 18)
        elif kind == "dead":
            p.fill_(50 * (p.dim() == 1))


def choose_settings(name, draw):
    small = name.startswith("table")
    values = {
        "noise": draw.choice(["worker", "worker", "server"]),
        "clip_norm": 10 ** draw.uniform(-6, 2),
        "microbatch": draw.choice([None, 1, 2, 7, 100]),
        "clip_quantile": draw.choice([None, 0.5]),
        "compression": 1 if small else draw.choice([30, 60] if name == "resnet9" else [1, 4, 20]),
        "bits": 32,
    }
    return values | {"rows": draw.choice([1, 3]) if values["compression"] > 1 else 1}


def odd_example(examples, draw):
    x, y = examples(1)
    kind = draw.choice(["usual", "usual", "huge", "nan", "label"])
    if kind == "label":
        return x, y + 1000
    return (x * {"usual": 1, "huge": 1e30, "nan": torch.nan}[kind] if x.is_floating_point() else x), y


class Experiment:
    """Nodes with a ledger each, against one server."""

    def __init__(self, name, device, folder, monkeypatch, **values):
        build, self.examples, self.microbatch = BUILT_IN[name]
        loss = language.loss if self.examples is tokens else classification.cross_entropy
        self.task = Task(build_model=build, loss=loss, score=None, client_data=None, train_size=100, clients=1)
        values = {"rounds": 3, "noise_multiplier": 50, "device": str(device), **values}
        self.server = prepare(parse(values), "local", self.task).server
        self.folder, self.before_noise = folder, []

        def watched(add_noise, table, *_):
            self.before_noise.append(table.double().cpu() / self.server.setup.plan.clip_norm)
            return add_noise(table)

        around_local_noise(monkeypatch, watched)

    def node(self, data):
        ledger = self.folder / f"{len(list(self.folder.iterdir()))}.ledger"
        Ledger.create(ledger, LedgerTerms(8, 1e-5, "example", "server"))
        task, server = dataclasses.replace(self.task, client_data=lambda _: data), self.server
        clients = Clients(
            server.setup, task, range(1), server.replica.device, Operator(ledger, microbatch=self.microbatch)
        )
        return clients, ledger

    def observe(self, node):
        """All that can be seen of a round but the noisy values, and the table before its noise, in clip norms."""
        replies = ask(self.server, node[0])
        return ([(wire.kind_of(x), len(x)) for x in replies], Ledger(node[1]).statement()), self.before_noise[-1]

    def rounds(self, draw):
        for round in range(3):
            self.server.replica.round = round
            choose_weights(self.server.replica.model, draw)
            yield


def leftovers(name, seed, device, folder, monkeypatch):
    """For each choice of weights, how far one more example moves the sum beyond its own clipped table."""
    draw = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    test = Experiment(name, device, folder, monkeypatch, batch_size=100, **choose_settings(name, draw))
    width = test.microbatch or 288
    size = draw.choice([0, width - 1, width, 2 * width, draw.randint(1, 2 * width)])
    rest, one, place = test.examples(size), odd_example(test.examples, draw), draw.randint(0, size)
    more = tuple(torch.cat([x[:place], new, x[place:]]) for x, new in zip(rest, one, strict=True))
    nodes = [test.node(data) for data in (rest, more, one)]
    for _ in test.rounds(draw):
        (seen, without), (seen_with, within), (_, own) = map(test.observe, nodes)
        assert seen == seen_with and seen[0][-1][0] == wire.Kind.UPLOAD
        assert (within - without).norm() <= 1 + 1e-9
        yield float((within - without - own).norm())


CASES = [(name, seed) for name in BUILT_IN for seed in range(1 if name in ("resnet9", "character-lstm") else 3)]


@pytest.mark.parametrize(("name", "seed"), CASES)
def test_an_example_adds_its_own_table_and_changes_nothing_else(name, seed, device, tmp_path, monkeypatch):
    assert max(leftovers(name, seed, device, tmp_path, monkeypatch)) < 1e-10


def test_the_ordinary_clipper_would_fail_that(tmp_path, monkeypatch):
    use_the_ordinary_clipper(monkeypatch)
    test = Experiment("digits", "cpu", tmp_path, monkeypatch, batch_size=100, noise="worker")
    x, y = test.examples(50)
    nn.init.normal_(test.server.replica.model[3].weight)
    without, within, own = (test.observe(test.node((x[rows], y[rows])))[1] for rows in (range(49), range(50), [49]))
    assert (within - without - own).norm() > 1e-8


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "resnet9"])
def test_a_client_stays_within_the_bound_and_never_fails(name, device, tmp_path, monkeypatch):
    draw = random.Random(name)
    local = {"local_steps": draw.choice([1, 3]), "local_lr": 10 ** draw.uniform(-3, 3), "local_batch_size": 4}
    test = Experiment(name, device, tmp_path, monkeypatch, unit="client", **local, **choose_settings(name, draw))
    x, y = test.examples(6)
    nodes = [test.node(data) for data in ((x[:0], y[:0]), (x, y), (x, y + 1000))]
    for _ in test.rounds(draw):
        seen, sent = zip(*map(test.observe, nodes), strict=True)
        assert seen[0] == seen[1] == seen[2] and seen[0][0][-1][0] == wire.Kind.UPLOAD
        assert not sent[0].any() and sent[1].norm() <= 1 + 1e-12 and not sent[2].any()


def test_a_scale_too_small_for_float32_stays_within_the_bound(tmp_path, monkeypatch):
    values = {"unit": "client", "clip_norm": 1e-6, "compression": 1, "noise": "worker"}
    test = Experiment("table-mlp", "cpu", tmp_path, monkeypatch, **values)
    data, model, norms = test.examples(20), test.server.replica.model, []
    for large in torch.logspace(37, 38.2, 12).tolist():
        for p in model.parameters():
            nn.init.zeros_(p)
        model[2].weight.data[:], model[2].bias.data[0] = torch.tensor([[large], [-large]]), 30
        norms.append(float(test.observe(test.node(data))[1].norm()))
    assert max(norms) == pytest.approx(1, abs=1e-12)


def test_no_setting_of_the_servers_changes_the_shape_of_a_pass(tmp_path, monkeypatch):
    sizes = set()
    for values, rows in (({"microbatch": 7, "batch_size": 100}, 3), ({"batch_size": 90}, 700)):
        test = Experiment("table-mlp", "cpu", tmp_path, monkeypatch, noise="worker", compression=1, **values)
        node = test.node(test.examples(rows))
        test.observe(node)
        node[0].replica.model.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
        test.server.replica.round = 1
        test.observe(node)
    assert sizes == {288}


def test_one_rows_type_is_not_passed_on_to_the_others(tmp_path, caplog):
    rows = [(torch.randn(5), 1)] * 20 + [(torch.randn(5), float("nan"))]
    with pytest.raises(fedsketch.FedsketchError):
        fedsketch.train(nn.Linear(5, 2), [rows], nn.CrossEntropyLoss(), noise="worker", out=tmp_path)
    assert "mixes the types float and int64" in caplog.text and not list(tmp_path.iterdir())


@pytest.mark.parametrize("other", [("x", "mask", "label"), ("label", "x")])
def test_the_first_row_does_not_pick_the_others_columns(other, tmp_path):
    rows = [{name: 1 if name == "label" else torch.randn(5) for name in names} for names in (("x", "label"), other)]
    with pytest.raises(fedsketch.FedsketchError, match="differ in their columns"):
        fedsketch.train(nn.Linear(5, 2), [rows], nn.CrossEntropyLoss(), out=tmp_path)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(torch.sparse.mm(torch.eye(5).to_sparse(), x.T).T),
        lambda m, x: m.a(x.view(8, 5)),
        lambda m, x: m.a(x) + torch.zeros(10, 2)[x[:, 0].long() - 100],
    ],
)
def test_a_model_that_only_made_up_examples_upset_is_not_refused(forward):
    refuse_broken_model(Wired(forward, a=nn.Linear(5, 2)), classification.cross_entropy, vectors(5)(0), 8)


class Counting(nn.Linear):
    def forward(self, x):
        self.calls += x.sum()
        return super().forward(x)


@pytest.mark.parametrize("unit", ["example", "client"])
@pytest.mark.parametrize("fault", ["float64", "shape", "buffer", "backward", "axis"])
def test_a_model_that_fails_on_every_example_spends_nothing(unit, fault, tmp_path):
    model = (Counting if fault == "buffer" else nn.Linear)(5 + (fault == "shape"), 2)
    model.register_buffer("calls", torch.zeros(()))
    extra = {"backward": [nn.Sigmoid(), nn.ReLU(inplace=True)], "axis": [nn.Softmax(2)]}
    model = nn.Sequential(model, *extra[fault]) if fault in extra else model
    x = torch.randn(20, 5, dtype=torch.float64 if fault == "float64" else None)
    data, reason = torch.utils.data.TensorDataset(x, x[:, 0].gt(0).long()), "fails on any example|changes 'calls'"
    with pytest.raises(fedsketch.FedsketchError, match=reason):
        fedsketch.train(model, [data], nn.CrossEntropyLoss(), noise="worker", unit=unit, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_last_bit_of_a_norm_cannot_flip_its_count():
    """That bit may depend on the other units in a pass, and a server can put every norm on the bound."""
    server, clients = federation_on(toy_task(), noise="worker", clip_quantile=0.5, compression=2)
    plan, scales = server.setup.plan, torch.tensor([0.99, 1 - 2e-16, 1 + 2e-16, 1.01], dtype=torch.float64)
    counts = clients.worker.query._counts(plan.sketch_bound * scales) / (plan.count_share * plan.clip_norm)
    assert counts.tolist() == pytest.approx([1, 0, 0, -1], abs=1e-9)
