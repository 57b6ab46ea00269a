import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedsketch import FedsketchError
from fedsketch.clipping.batches import mapped, size_of, take
from fedsketch.clipping.model import layout_of, trainable
from fedsketch.queries.local_training import LocalTraining, groups, training
from fedsketch.queries.local_training.local_steps import LocalSteps
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.tasks import models
from tests.oracle import Wired, explicit_sketch

pytestmark = pytest.mark.filterwarnings("error")
LR = 0.1


def loss_fn(model, batch):
    x, y = batch.values() if isinstance(batch, dict) else batch
    return F.cross_entropy(model(x), y, reduction="none")


def vectors(n):
    return torch.randn(n, 40)


def tokens(n):
    return torch.randint(30, (n, 3))


def two_layers(forward, **parts):
    return lambda: Wired(forward, a=nn.Linear(40, 48), b=nn.Linear(48, 40, bias=False), **copy.deepcopy(parts))


def plain(m, x):
    return m.b(m.a(x).tanh())


def frozen():
    model = two_layers(plain, idle=nn.Linear(30, 30))()
    model.a.weight.requires_grad_(False)
    return model


def tied():
    model = Wired(lambda m, x: m.out(m.embed(x).mean(1).tanh()), embed=nn.Embedding(30, 20, 0), out=nn.Linear(20, 30))
    model.out.weight = model.embed.weight
    return model


def hooked():
    model = two_layers(plain)()
    model.a.weight.register_hook(lambda gradient: gradient)
    return model


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return plain(m, x / m.calls)


def remembering(m, x):
    m.seen.append(x.mean(0))
    m.loose.add_(x.mean().float())
    return plain(m, x + sum(m.seen) + m.loose)


def with_memory():
    model = two_layers(remembering, seen=[])()
    model.loose = torch.zeros(())
    return model


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


# For each: the model, its inputs, and whether clients must be trained together.
MODELS = {
    "mlp": (lambda: models.mlp(40, 64), vectors, True),
    "wide": (lambda: models.mlp(300, 256), lambda n: torch.randn(n, 3, 100), True),
    "cnn": (lambda: models.cnn(), lambda n: torch.randn(n, 1, 28, 28), True),
    "grouped": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, padding="same", groups=2, bias=False),
            nn.GroupNorm(2, 4),
            nn.ReLU(True),
            nn.Conv2d(4, 2, 2, dilation=2),
            nn.SiLU(True),
            nn.Flatten(),
        ),
        lambda n: torch.randn(n, 2, 5, 4),
        True,
    ),
    "pooled": (
        lambda: nn.Sequential(nn.Conv2d(1, 3, 2), nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(2, 1), nn.Flatten()),
        lambda n: torch.randn(n, 1, 6, 7),
        True,
    ),
    "viewed": (
        lambda: Wired(lambda m, x: F.max_pool2d(m.conv(x), 2).view(-1, 12), conv=nn.Conv2d(2, 3, 2)),
        lambda n: torch.randn(n, 2, 5, 5),
        False,
    ),
    "characters": (
        lambda: Wired(
            lambda m, x: m.out(m.norm(m.conv(m.embed(x).mT).mT)).mean(1),
            embed=nn.Embedding(30, 8),
            conv=nn.Conv1d(8, 32, 2),
            norm=nn.LayerNorm(32),
            out=nn.Linear(32, 30),
        ),
        tokens,
        True,
    ),
    "tied": (tied, tokens, True),
    "frozen": (frozen, vectors, True),
    "reused": (two_layers(lambda m, x: plain(m, plain(m, x)) + plain(m, x)), vectors, True),
    "in place": (two_layers(lambda m, x: m.b(m.a(x).relu_()).mul_(m.scale), scale=torch.tensor(2.0)), vectors, True),
    "mixing": (two_layers(lambda m, x: plain(m, x + x.mean(0) + x.flip(0)) * len(x) ** -0.5), vectors, True),
    "detached": (two_layers(lambda m, x: plain(m, x) + m.a.weight.detach().sum(0)), vectors, True),
    "constant input": (two_layers(lambda m, x: plain(m, x) * plain(m, m.v), v=torch.ones(40)), vectors, True),
    "lstm": (
        lambda: Wired(
            lambda m, x: m.out(m.lstm(m.embed(x))[0][:, -1]),
            embed=nn.Embedding(30, 8, sparse=True),
            lstm=nn.LSTM(8, 12, batch_first=True),
            out=nn.Linear(12, 30),
        ),
        tokens,
        False,
    ),
    "attention": (
        lambda: nn.Sequential(
            nn.Embedding(30, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), nn.Flatten()
        ),
        tokens,
        False,
    ),
    "branching": (two_layers(lambda m, x: plain(m, x if x.sum() > 0 else -x)), vectors, False),
    "writes to its batch": (two_layers(lambda m, x: plain(m, x.mul_(0.5))), vectors, False),
    "checkpoint": (two_layers(lambda m, x: checkpoint(plain, m, x, use_reentrant=False)), vectors, False),
    "own function": (two_layers(lambda m, x: plain(m, x) + Doubled.apply(m.v), v=torch.ones(40)), vectors, False),
    "own vmap": (two_layers(lambda m, x: torch.vmap(lambda row: plain(m, row))(x)), vectors, False),
    "hooked": (hooked, vectors, False),
    "counting": (two_layers(counting), vectors, False),
    "remembering": (with_memory, vectors, False),
}


def cohort(inputs, sizes):
    return [(7 * i - 3, (inputs(n), torch.randint(10, (n,)))) for i, n in enumerate(sizes)]


def sketch_of(model, compression=1, rows=1):
    return FactoredSketch(layout_of(model, compression, rows), 5)


def oracle(model, clients, steps, batch_size, sketch, proximal=0):
    """Torch's SGD on a float64 copy for each client."""
    rows = []
    for seed, data in clients:
        local = copy.deepcopy(model).double()
        data = mapped(data, lambda x: x.double() if x.is_floating_point() else x)
        optimizer = torch.optim.SGD(local.parameters(), LR)
        for index in LocalSteps(model, loss_fn, steps, batch_size, 1).minibatches(seed, size_of(data)):
            if len(index):
                optimizer.zero_grad()
                loss = loss_fn(local, take(data, index)).mean()
                for name, p in trainable(local).items() if proximal else ():
                    loss = loss + proximal / 2 * (p - model.get_parameter(name).detach()).square().sum()
                loss.backward()
                optimizer.step()
        moved = {name: (model.get_parameter(name) - p).detach() for name, p in trainable(local).items()}
        rows.append(explicit_sketch(sketch, moved) / (LR * steps))
    return torch.stack(rows)


def rows_of(local, clients, sketch):
    return torch.cat(list(local.tables(iter(clients), LR, sketch)))


def assert_rows(found, expected, tolerance=1e-4):
    assert found.dtype == torch.float32 and found.shape == expected.shape and not found.requires_grad
    assert ((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.fixture(autouse=True)
def _pairs_go_together(monkeypatch):
    monkeypatch.setattr(groups, "_FEWEST", 2)


@pytest.fixture
def alone(monkeypatch):
    """The clients that were trained alone."""
    seen, train = [], training.train_alone
    monkeypatch.setattr(training, "train_alone", lambda *args: seen.append(args[1]) or train(*args))
    return seen


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("steps", "batch_size", "compression"), [(1, None, 2), (3, None, 1), (8, 2, 2)])
def test_rows_match_the_oracle(name, steps, batch_size, compression, alone):
    build, inputs, together = MODELS[name]
    model, clients = build(), cohort(inputs, [5, 1, 0, 5, 1, 5])
    sketch, data = sketch_of(model, compression), copy.deepcopy(clients)
    found = rows_of(LocalTraining(model, loss_fn, steps, batch_size), clients, sketch)
    assert_rows(found, oracle(model, data, steps, batch_size, sketch))
    assert not (together and alone)
    torch.testing.assert_close(clients, data, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mlp", "wide", "tied", "frozen", "reused", "branching"])
@pytest.mark.parametrize(("steps", "batch_size"), [(1, None), (4, None), (9, 2)])
def test_the_proximal_term_matches_the_oracle(name, steps, batch_size, alone):
    build, inputs, together = MODELS[name]
    model, clients = build(), cohort(inputs, [5, 1, 0, 5, 1])
    local, sketch = LocalTraining(model, loss_fn, steps, batch_size, proximal=3.0), sketch_of(model, 2)
    found, expected = rows_of(local, clients, sketch), oracle(model, clients, steps, batch_size, sketch, 3.0)
    assert_rows(found, expected)
    assert not (together and alone)
    assert_rows(local.table_alone(clients[0], LR, sketch)[None], expected[:1])
    without = rows_of(LocalTraining(model, loss_fn, steps, batch_size), clients, sketch)
    assert torch.equal(found, without) if steps == 1 else (found - without).norm() > 0.05 * without.norm()


@settings(max_examples=40)
@given(
    st.sampled_from(["mlp", "reused", "mixing", "tied", "characters"]),
    st.lists(st.sampled_from([0, 1, 2, 3, 7, 30]), min_size=1, max_size=9),
    st.integers(1, 9),
    st.sampled_from([None, 1, 2, 3, 50]),
    st.sampled_from([(1, 1), (3, 1), (2, 3)]),
    st.sampled_from([(1 << 26, 1 << 20), (1 << 17, 1 << 20), (1 << 26, 3000)]),
)
def test_any_cohort_matches_the_oracle(name, sizes, steps, batch_size, folding, limits):
    build, inputs, _ = MODELS[name]
    model, clients = build(), cohort(inputs, sizes)
    sketch = sketch_of(model, *folding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_WINDOW_BYTES", limits[0])
        patch.setattr(training, "_BLOCK_CELLS", limits[1])
        found = rows_of(LocalTraining(model, loss_fn, steps, batch_size), clients, sketch)
    assert_rows(found, oracle(model, clients, steps, batch_size, sketch), 1e-3)


@pytest.mark.parametrize("name", ["mlp", "cnn", "grouped", "mixing", "branching", "remembering", "dropout"])
@pytest.mark.parametrize("change", ["values", "size", "empty", math.nan, math.inf, 1e30])
def test_a_row_depends_on_no_other_client(name, change):
    dropout = two_layers(lambda m, x: m.b(F.dropout(m.a(x)))), vectors, False
    build, inputs, _ = MODELS.get(name, dropout)
    model, clients = build(), cohort(inputs, [4] * 5)
    local, sketch = LocalTraining(model, loss_fn, 3, 2), sketch_of(model, 2)
    before = rows_of(local, clients, sketch)
    x, y = cohort(inputs, [{"size": 9, "empty": 0}.get(change, 4)])[0][1]
    clients[1] = clients[1][0], (x if isinstance(change, str) else x * change, y)
    after, others = rows_of(local, clients, sketch), [0, 2, 3, 4]
    assert not torch.allclose(after[1], before[1])
    assert_rows(after[others], before[others], 0 if change == "values" else 1e-4)


@pytest.mark.parametrize("batch_size", [16, None])
@pytest.mark.parametrize("change", ["empty", "smaller", math.nan])
def test_unstable_steps_magnify_nothing_of_another_client(batch_size, change, alone):
    """At this rate one bit of rounding grows a thousandfold or more."""
    model, clients = models.mlp(40, 64), cohort(vectors, [32] * 5)
    local, sketch = LocalTraining(model, loss_fn, 40, batch_size, expected=4), sketch_of(model)

    def others(clients):
        return torch.cat(list(local.tables(clients, 8.0, sketch)))[1:]

    before, (seed, (x, y)) = others(clients), clients[0]
    assert not alone
    first = {"empty": (x[:0], y[:0]), "smaller": (x[:9], y[:9])}.get(change) or (x * change, y)
    assert_rows(others([(seed, first), *clients[1:]]), before, 1e-6)
    nudged = others([(seed, (x * (1 + 2**-22), y)) for seed, (x, y) in clients])
    assert (nudged - before).norm() > 1e-4 * before.norm()


@pytest.mark.parametrize("token", [30, -1])
def test_a_token_out_of_range_never_reads_another_clients_weights(token):
    model, clients = tied(), cohort(tokens, [2] * 3)
    clients[1][1][0][1, 0] = token
    with pytest.raises(IndexError):
        rows_of(LocalTraining(model, loss_fn, 2, None), clients, sketch_of(model))


def test_dropout_follows_the_seed_and_leaves_torchs_generator_alone():
    model = nn.Sequential(nn.Dropout(), nn.Linear(40, 10))
    data, state = cohort(vectors, [1])[0][1], torch.get_rng_state()
    a, b, c = rows_of(LocalTraining(model, loss_fn, 1, None), [(1, data), (2, data), (1, data)], sketch_of(model))
    assert torch.equal(a, c) and not torch.equal(a, b) and 0.2 < (a == 0).float().mean() < 0.8
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["mlp", "lstm"])
def test_follows_a_flat_vector_and_leaves_it_as_found(name):
    build, inputs, _ = MODELS[name]
    model, clients = build(), cohort(inputs, [3, 3, 2])
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    first, *others = model.parameters()
    first.grad = torch.ones_like(first)
    local, sketch = LocalTraining(model, loss_fn, 2, None), sketch_of(model)
    for _ in range(2):
        before = flat.mul_(0.5).clone()
        with torch.no_grad():
            found = rows_of(local, [(seed, {"x": x, "y": y}) for seed, (x, y) in clients], sketch)
        assert_rows(found, oracle(model, clients, 2, None, sketch))
        assert torch.equal(flat, before) and torch.equal(nn.utils.parameters_to_vector(model.parameters()), before)
    assert (first.grad == 1).all() and all(p.grad is None for p in others)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.bfloat16, 0.05)])
def test_other_precisions(dtype, tolerance):
    model = models.mlp(300, 256).to(dtype)
    clients, sketch = cohort(lambda n: torch.randn(n, 300).to(dtype), [3, 3, 2]), sketch_of(model)
    found = rows_of(LocalTraining(model, loss_fn, 2, None), clients, sketch)
    assert_rows(found, oracle(model, clients, 2, None, sketch), tolerance)


def test_runs_on_each_device(device):
    model, clients = models.cnn(), cohort(MODELS["cnn"][1], [5, 5, 1, 0])
    sketch = sketch_of(model, 2)
    expected = oracle(model, clients, 3, 2, sketch)
    clients = [(seed, mapped(data, lambda x: x.to(device))) for seed, data in clients]
    assert_rows(rows_of(LocalTraining(model.to(device), loss_fn, 3, 2), clients, sketch).cpu(), expected, 1e-3)


def test_several_steps_are_taken_in_groups_whose_size_no_client_changes(monkeypatch):
    """Unlike the rounding that another size would bring, this shows on every processor."""
    model, clients, passes, train = models.mlp(40, 64), cohort(vectors, [16] * 7), [], groups.Together.train
    monkeypatch.setattr(groups.Together, "train", lambda *args: passes.append(len(args[1])) or train(*args))
    local = LocalTraining(model, loss_fn, 2, 16, expected=8)
    rows_of(local, clients, sketch_of(model))  # with the trial passes
    passes.clear()
    for count in (7, 6, 5):
        rows_of(local, clients[:count], sketch_of(model))
    assert passes == [8, 8, 8]


def test_microbatch_bounds_a_pass(monkeypatch, alone):
    model, clients, passes, train = models.mlp(40, 64), cohort(vectors, [2] * 5 + [11]), [], groups.Together.train
    monkeypatch.setattr(groups.Together, "train", lambda *args: passes.append(len(args[1])) or train(*args))
    sketch = sketch_of(model)
    expected, widths = oracle(model, clients, 2, None, sketch), []
    model.register_forward_pre_hook(lambda _, inputs: widths.append(len(inputs[0])))
    assert_rows(rows_of(LocalTraining(model, loss_fn, 2, None, microbatch=4), clients, sketch), expected)
    assert max(passes) == 2 and max(widths) == 4 and len(alone) == 1


@pytest.mark.parametrize("size", [0, 6])
def test_an_endless_cohort_is_taken_lazily(size, monkeypatch):
    monkeypatch.setattr(training, "_WINDOW_BYTES", 1 << 19)
    model, taken, data = models.mlp(40, 64), itertools.count(), cohort(vectors, [size])[0][1]
    blocks = LocalTraining(model, loss_fn, 2, None).tables(((i, data) for i in taken), LR, sketch_of(model))
    assert 1 < len(next(blocks)) < next(taken) < 200


@given(st.integers(-(2**63), 2**64), st.integers(1, 40), st.integers(1, 12), st.integers(1, 50))
def test_an_epoch_repeats_no_example(seed, size, steps, batch_size):
    local_steps = LocalSteps(None, None, steps, batch_size, 1)
    order, width = local_steps.minibatches(seed, size), min(size, batch_size)
    assert order.shape == (steps, width) and torch.equal(order, local_steps.minibatches(seed, size))
    for epoch in order.split(size // width):
        assert len(set(epoch.flatten().tolist()) & set(range(size))) == epoch.numel()


def test_each_seed_and_epoch_has_its_own_order():
    local_steps = LocalSteps(None, None, 4, 10, 1)
    epochs = torch.cat([local_steps.minibatches(seed, 20).view(2, 20) for seed in range(3)])
    assert len(epochs.unique(dim=0)) == 6


@pytest.mark.parametrize(
    "change",
    [
        lambda m, x: m.state.add_(x.sum()),
        lambda m, x: setattr(m, "state", torch.maximum(m.state, torch.tensor(len(x) - 1.0) * x.max())),
        lambda m, x: m.a.bias.detach().add_(1),
    ],
)
def test_a_model_that_changes_itself_is_refused_and_put_back(change):
    model = two_layers(lambda m, x: (change(m, x), plain(m, x))[1])()
    model.register_buffer("state", torch.zeros(()))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(FedsketchError, match="the forward pass changes"):
        rows_of(LocalTraining(model, loss_fn, 2, None), cohort(vectors, [3, 3]), sketch_of(model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_bad_input_is_refused():
    model = models.mlp(40, 64)
    with pytest.raises(FedsketchError, match="mixes the examples"):
        LocalTraining(nn.BatchNorm1d(3), loss_fn, 1, None)
    with pytest.raises(FedsketchError, match="steps of at least 1"):
        LocalTraining(model, loss_fn, 0, None)
    for proximal in (-0.1, math.nan, math.inf):
        with pytest.raises(FedsketchError, match="proximal term of at least 0"):
            LocalTraining(model, loss_fn, 2, None, proximal=proximal)
    with pytest.raises(FedsketchError, match="one loss for each example"):
        rows_of(LocalTraining(model, lambda m, b: m(b[0]), 1, None), cohort(vectors, [3, 3]), sketch_of(model))
    with torch.inference_mode(), pytest.raises(FedsketchError, match="inference_mode"):
        rows_of(LocalTraining(model, loss_fn, 1, None), cohort(vectors, [3, 3]), sketch_of(model))
