import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsketch import Clipper, FedsketchError, replace_batch_norm
from fedsketch.clipping.model import layout_of
from fedsketch.tasks.classification import cross_entropy
from tests.oracle import MODES, Wired, assert_matches, gradients, squared_output, tables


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
@pytest.mark.parametrize("mode", MODES)
def test_an_example_that_is_not_finite_adds_zero(device, bad, compression, mode):
    (x, y), clipper = (
        examples(device=device),
        Clipper(network().to(device), cross_entropy, 1.0, mode, compression),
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


@pytest.mark.parametrize(
    ("options", "batch", "words"),
    [
        ({"max_norm": 0}, None, "max_norm"),
        ({"max_norm": math.nan}, None, "max_norm"),
        ({"max_norm": [1.0]}, None, "1 bounds for 10"),
        ({"max_norm": {"0": 1.0}}, None, "no bound for parameter '1.weight'"),
        ({"max_norm": {"": 1.0, "9": 1.0}}, None, "'9', which covers no"),
        ({"whole": ["bias"]}, None, "'bias' is not a trainable"),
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


@pytest.mark.parametrize("mode", [*MODES, "elegant"])
@pytest.mark.parametrize("compression", [1, 4])
def test_per_layer_bounds_clip_each_layer_by_its_own_norm(device, mode, compression):
    model, batch = network().to(device), examples(device=device)
    expected, blocks = tables(model, cross_entropy, batch, compression), layout_of(model, compression, 1).blocks
    by_module = {"0": 0.3, "4.bias": 0.01, "": 0.5}
    each = [0.02 * (i + 1) for i in range(len(blocks))]
    owners = [next(key for key in by_module if block.name.startswith(key)) for block in blocks]
    for max_norm, keys in ((by_module, owners), (each, range(len(blocks)))):
        owner = [key for key, block in zip(keys, blocks, strict=True) for _ in range(block.cells)]
        table = torch.zeros(len(owner), dtype=torch.float64)
        for key in set(keys):
            cells = torch.tensor([cell == key for cell in owner])
            table[cells] = (max_norm[key] / expected[:, cells].norm(dim=1)).clamp(max=1) @ expected[:, cells]
        result = Clipper(model, cross_entropy, max_norm, mode, compression)(batch)
        torch.testing.assert_close(result.table.cpu(), table.float())
        torch.testing.assert_close(result.norms.cpu(), expected.norm(dim=1).float(), rtol=1e-4, atol=0)


def test_parameters_that_travel_whole_come_back_exactly_and_share_the_bound():
    model, batch, whole = network(), examples(), ["7.weight", "0.bias"]
    exact = Clipper(model, cross_entropy, math.inf)(batch).grads()
    result = Clipper(model, cross_entropy, math.inf, compression=3, rows=3, whole=whole)(batch)
    assert 3 * len(result.table) <= sum(p.numel() for p in model.parameters())
    torch.testing.assert_close([result.grads()[name] for name in whole], [exact[name] for name in whole])
    one = Clipper(model, cross_entropy, 1e-3, compression=3, rows=3, whole=whole)(examples(1))
    assert one.table.norm() == pytest.approx(1e-3, rel=1e-5)


def test_per_example_grads_are_the_oracles(device):
    model, batch = network().to(device), examples(device=device)
    each = list(gradients(model, cross_entropy, batch))
    expected = {name: torch.stack([one[name] for one in each]).float() for name in each[0]}
    found = Clipper(model, cross_entropy, 1e-3, compression=4, microbatch=3).per_example_grads(batch)
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("compression", [1, 4])
def test_under_bfloat16_autocast_norms_are_float32_and_bound_the_table(device, mode, compression):
    model, batch = network().to(device), examples(device=device)
    with torch.autocast(device.type, torch.bfloat16):
        result = assert_matches(model, cross_entropy, batch, mode, compression, tolerance=0.1)
        one = Clipper(model, cross_entropy, 1e-3, mode, compression)(examples(1, device))
    assert result.norms.dtype == result.table.dtype == torch.float32
    assert one.table.norm().item() == pytest.approx(1e-3, rel=1e-5)


def test_a_float64_model_matches_to_float64_accuracy():
    x, y = examples()
    assert_matches(network().double(), cross_entropy, (x.double(), y), compression=3, tolerance=1e-12)


def test_replace_batch_norm_gives_a_copy_that_can_be_clipped():
    model = nn.Sequential(
        nn.Conv2d(2, 6, 1), nn.Sequential(nn.BatchNorm2d(6), nn.InstanceNorm2d(6, track_running_stats=True))
    )
    nn.init.normal_(model[1][0].weight)
    fixed = replace_batch_norm(model)
    assert (type(model[1][0]), type(fixed[1][0]), fixed[1][0].num_groups) == (nn.BatchNorm2d, nn.GroupNorm, 3)
    assert torch.equal(fixed[1][0].weight, model[1][0].weight)
    assert_matches(fixed.append(nn.Conv2d(6, 2, 3)), squared_output, examples()[:1], tolerance=1e-3)


@pytest.mark.parametrize("positions", [16, 128])
def test_many_products_that_cancel_cannot_break_the_bound(positions):
    clipper = Clipper(nn.Linear(512, 512, bias=False), lambda m, b: (m(b[0]) * b[1]).sum((1, 2)), 1.0, "fused")
    for _ in range(20):
        x, g = 100 * torch.randn(512), torch.randn(512)
        xs = torch.stack([x, x + 1e-2 * torch.randn(512)]).repeat_interleave(positions // 2, 0)
        assert (
            clipper((xs[None], torch.stack([g, -g]).repeat_interleave(positions // 2, 0)[None])).table.norm() <= 1.001
        )


def test_a_factor_whose_squares_underflow_cannot_break_the_bound():
    clipper = Clipper(nn.Linear(256, 256, bias=False), lambda m, b: (m(b[0]) * b[1]).sum(1), 1e-3)
    assert clipper((torch.full((1, 256), 5e17), torch.full((1, 256), 2e-23))).table.norm() <= 1e-3
