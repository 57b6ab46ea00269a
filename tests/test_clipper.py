import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsketch import Clipper, FedsketchError
from fedsketch.tasks.classification import cross_entropy
from tests.oracle import Wired, assert_matches, gradients, squared_output


def network():
    return nn.Sequential(
        nn.Conv2d(2, 8, 3, padding=1),
        nn.GroupNorm(2, 8),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(8 * 16, 24),
        nn.LayerNorm(24),
        nn.Tanh(),
        nn.Linear(24, 3),
    )


def examples(size=7, device="cpu"):
    return torch.randn(size, 2, 4, 4, device=device), torch.randint(3, (size,), device=device)


def test_uncompressed_grads_are_the_clipped_sum_by_name(device):
    model, batch = network().to(device), examples(device=device)
    each = list(gradients(model, cross_entropy, batch))
    scales = [min(1, 0.5 / math.hypot(*(x.norm() for x in one.values()))) for one in each]
    expected = {name: sum(s * one[name] for s, one in zip(scales, each, strict=True)).float() for name in each[0]}
    torch.testing.assert_close(Clipper(model, cross_entropy, 0.5)(batch).grads(), expected, check_device=False)


@pytest.mark.parametrize("microbatch", [1, 3, None])
@pytest.mark.parametrize(("compression", "rows"), [(1, 1), (6, 1), (3, 4)])
def test_microbatches_and_rows_give_the_oracles_table(device, microbatch, compression, rows):
    model, batch = network().to(device), examples(device=device)
    result = assert_matches(model, cross_entropy, batch, compression=compression, rows=rows, microbatch=microbatch)
    assert len(result.table) * compression <= sum(p.numel() for p in model.parameters())


def test_no_pass_holds_more_than_a_microbatch():
    sizes = []

    def loss(model, batch):
        sizes.append(len(batch["x"]))
        return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")

    x, y = examples(50)
    assert Clipper(network(), loss, 1.0, microbatch=8)({"x": x, "y": y}).norms.shape == (50,)
    assert max(sizes) == 8


def test_the_mean_over_hashes_converges_to_the_gradient():
    model, batch = network(), examples()
    truth = Clipper(model, cross_entropy, math.inf)(batch).table
    clipper = Clipper(model, cross_entropy, math.inf, compression=4)
    estimates = torch.stack([torch.cat([g.flatten() for g in clipper(batch, s).grads().values()]) for s in range(400)])
    single = (estimates - truth).norm(dim=1).mean()
    assert single > truth.norm() / 2  # the control: one hash alone is far off
    assert (estimates.mean(0) - truth).norm() < 1.3 * single / 400**0.5


def test_the_model_and_the_random_stream_are_left_as_found():
    model, batch = nn.Sequential(network(), nn.Dropout()), examples()
    model[0][0].bias.requires_grad_(False)
    model[0][4].weight.grad = torch.ones(24, 128)
    before = copy.deepcopy(model)
    torch.manual_seed(1)
    with torch.no_grad():
        result = Clipper(model, cross_entropy, 1.0, compression=4)(batch)
    after_clipping = torch.rand(1)
    assert "0.0.bias" not in result.grads()
    assert result.table.any()
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["0.4.weight"]
    assert model[0][4].weight.grad.eq(1).all()
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
    torch.manual_seed(1)
    model(batch[0])
    assert torch.rand(1) == after_clipping


def test_an_empty_batch_gives_a_table_of_zeros():
    result = Clipper(network(), cross_entropy, 1.0, compression=4)(examples(0))
    assert result.norms.shape == (0,)
    assert len(result.table) > 0
    assert not result.table.any()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("compression", [1, 4])
def test_an_example_that_is_not_finite_adds_zero(device, bad, compression):
    (x, y), clipper = (
        examples(device=device),
        Clipper(network().to(device), cross_entropy, 1.0, compression=compression),
    )
    x[0, 0, 0, 0] = bad
    result = clipper((x, y))
    assert result.norms.isfinite().tolist() == [False] + [True] * 6
    torch.testing.assert_close(result.table, clipper((x[1:], y[1:])).table)


@pytest.mark.parametrize("compression", [1, 3])
def test_tied_repeated_and_unused_parameters_share_one_norm(device, compression):
    def forward(m, x):
        m.unused(x)
        return m.b(F.linear(m.a(m.a(x).relu_()).tanh(), m.a.weight))

    model = Wired(forward, a=nn.Linear(20, 20), b=nn.Linear(20, 20), unused=nn.Linear(20, 3), idle=nn.Linear(2, 2))
    model.b.weight = model.a.weight
    assert_matches(model.to(device), squared_output, (torch.randn(5, 2, 20, device=device),), compression=compression)


HIDDEN_USES = {
    "no rule": lambda m, x: m.a(x) * m.a.weight.logsumexp(1).cumsum(0).mul(x).sin(),
    "time first": lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1),
    "time first, flattened": lambda m, x: m.a(x.transpose(0, 1).flatten(0, 1)).view(3, -1, 6).transpose(0, 1),
    "reversed": lambda m, x: m.a(m.a(x).flip(0)).flip(0),
    "sorted by the data": lambda m, x: m.a(m.a(x)[(order := x.sum((1, 2)).argsort())])[order.argsort()],
}


@pytest.mark.parametrize("name", HIDDEN_USES)
@pytest.mark.parametrize("compression", [1, 2])
def test_what_the_rules_cannot_follow_takes_the_general_path(name, compression):
    model = Wired(HIDDEN_USES[name], a=nn.Linear(6, 6))
    assert_matches(model, squared_output, (torch.randn(3, 3, 6),), compression=compression, slow=True)


def test_an_order_that_was_harmless_in_the_first_batch_is_still_caught():
    model, x = Wired(HIDDEN_USES["sorted by the data"], a=nn.Linear(6, 6)), torch.randn(4, 3, 6)
    x, clipper = x[x.sum((1, 2)).argsort()], Clipper(model, squared_output, 1.0)
    in_order = clipper((x,)).norms
    with pytest.warns(UserWarning, match="reorders"):
        torch.testing.assert_close(clipper((x.flip(0),)).norms, in_order.flip(0))


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, affine=False).eval(),
        nn.InstanceNorm1d(4, track_running_stats=True),
    ],
)
def test_layers_that_keep_or_share_statistics_are_refused_by_name(layer):
    with pytest.raises(FedsketchError, match=rf"'1' \({type(layer).__name__}\)"):
        Clipper(nn.Sequential(nn.Linear(4, 4), layer), squared_output, 1.0)


MIXING = {
    "centred over the batch": lambda m, b: squared_output(m, (b[0] - b[0].mean(0),)),
    "divided by the batch size": lambda m, b: squared_output(m, b) / len(b[0]),
    "softmax over the batch": lambda m, b: m(b[0]).softmax(0)[:, 0],
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_loss_that_mixes_examples_is_refused(name, dropout):
    with pytest.raises(FedsketchError, match="examples mix"):
        Clipper(nn.Sequential(nn.Linear(4, 4), nn.Dropout(dropout)), MIXING[name], 1.0)((5 * torch.randn(6, 4),))


@pytest.mark.parametrize("detached", [False, True])
def test_mixing_too_faint_to_refuse_still_cannot_break_the_bound(detached):
    def forward(m, x):
        h = m.a(x)
        return m.b(h + 1e-3 * (h.detach() if detached else h).mean(0))

    model = Wired(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    assert_matches(model, squared_output, (torch.randn(6, 4),), slow=True)


@pytest.mark.parametrize(
    ("options", "batch", "words"),
    [
        ({"max_norm": 0}, None, "max_norm"),
        ({"max_norm": math.nan}, None, "max_norm"),
        ({"mode": "quick"}, None, "mode must be"),
        ({"compression": 0.5}, None, "compression"),
        ({"loss_fn": lambda m, b: cross_entropy(m, b).mean()}, examples(), "one loss for each example"),
        ({}, (torch.ones(3, 2, 4, 4), torch.ones(2)), "one row for each example"),
        ({}, torch.ones(3), "tuple or dict"),
    ],
)
def test_bad_arguments_are_named(options, batch, words):
    with pytest.raises(FedsketchError, match=words):
        Clipper(**{"model": network(), "loss_fn": cross_entropy, "max_norm": 1.0, **options})(batch)
