"""Both clippers on units of several rows, against the oracle."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedsketch import Clipper, FedsketchError
from fedsketch.clipping.strict import StrictClipper
from tests.oracle import MODES, Wired, tables

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def loss_fn(model, batch):
    """It has no `square`, for which the strict clipper would refuse a narrow pass."""
    out = model(*batch)
    error = (out[0] if isinstance(out, tuple) else out).flatten(1) - 1
    return (error * error).sum(1)


def mlp():
    return nn.Sequential(nn.Linear(20, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 2))


def tied():
    return Wired(lambda m, x: F.linear(m.words(x).tanh(), m.words.weight), words=nn.Embedding(50, 24))


def normal(*shape):
    return lambda n: torch.randn(n, *shape)


# Between them, these have every kind of term, both in factors and formed.
MODELS = {
    "mlp": (mlp, normal(20)),
    "sequence": (mlp, normal(3, 20)),
    "conv": (lambda: nn.Sequential(nn.Conv1d(2, 16, 2), nn.Conv1d(16, 80, 5, padding=2)), normal(2, 18)),
    "grouped conv": (lambda: nn.Conv2d(16, 24, 3, groups=2), normal(16, 3, 4)),
    "embedding": (lambda: nn.Embedding(40, 6), lambda n: torch.randint(5, (n, 2))),
    "tied": (tied, lambda n: torch.randint(5, (n, 2))),
    "gru": (lambda: nn.GRU(6, 12, batch_first=True), normal(2, 6)),
}


def units_of(sizes):
    units = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return units[torch.randperm(len(units))]


def truth(model, batch, units, *folding):
    """Each unit's table, and a bound that clips about half of them."""
    rows = tables(model, loss_fn, batch, *folding, seed=11)
    sums = rows.new_zeros(int(units.max()) + 1, rows.shape[1]).index_add_(0, units, rows)
    return sums, float(sums.norm(dim=1).median())


def assert_clipped(result, sums, bound):
    norms = sums.norm(dim=1)
    torch.testing.assert_close(result.norms.cpu().double(), norms, rtol=1e-4, atol=1e-4 * bound)
    assert (result.table.cpu() - (bound / norms).clamp(max=1) @ sums).norm() <= 1e-4 * bound * len(sums)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("folding", [(1, 1), (1.5, 2)])
def test_units_match_the_oracle(name, folding, device):
    build, inputs = MODELS[name]
    model, units = build().to(device), units_of([2, 1, 11, 2, 3, 1, 2])
    batch = (inputs(len(units)).to(device),)
    sums, bound = truth(model, batch, units, *folding)
    for mode, microbatch in zip(MODES, (None, None, 5, 7), strict=True):
        clipper = Clipper(model, loss_fn, bound, mode, folding[0], rows=folding[1], microbatch=microbatch)
        assert_clipped(clipper.by_unit(batch, units.to(device), 11), sums, bound)
    if name in ("mlp", "sequence", "tied"):  # it forms any term but a single outer product, whatever the layer
        assert_clipped(StrictClipper(model, loss_fn, bound, 8, *folding).by_unit(batch, units, 11), sums, bound)


@settings(max_examples=12)
@given(st.lists(st.sampled_from([1, 1, 2, 3, 4, 8, 9]), min_size=1, max_size=7), st.sampled_from([1, 2, 4, 8]))
def test_a_pass_may_end_anywhere(sizes, width):
    model, units = mlp(), units_of(sizes)
    batch = (torch.randn(len(units), 20),)
    sums, bound = truth(model, batch, units)
    assert_clipped(Clipper(model, loss_fn, bound, microbatch=width).by_unit(batch, units), sums, bound)
    assert_clipped(StrictClipper(model, loss_fn, bound, width).by_unit(batch, units), sums, bound)


def both(model, bound=1.0, loss=loss_fn, width=32):
    return Clipper(model, loss, bound, microbatch=width), StrictClipper(model, loss, bound, width)


def test_the_general_path_with_a_parameter_that_only_some_rows_use():
    def forward(m, x):
        return torch.stack([torch.einsum("i,oi->o", row, m.a if row.sum() > 0 else m.b) for row in x])

    model = Wired(forward, a=torch.randn(2, 4), b=torch.randn(2, 4))
    batch, units = (torch.randn(9, 4),), units_of([1, 5, 2, 1])
    sums, bound = truth(model, batch, units)
    for clipper in both(model, bound):
        with pytest.warns(UserWarning, match="pass of its own"):
            assert_clipped(clipper.by_unit(batch, units), sums, bound)


def test_units_share_passes_and_a_large_one_spans_many():
    model, units = mlp(), units_of([1, 2, 3] * 100 + [2000])
    batch, widths = (torch.randn(len(units), 20),), []
    large = torch.autograd.grad(loss_fn(model, (batch[0][units == 300],)).sum(), list(model.parameters()))
    model.register_forward_pre_hook(lambda _, inputs: widths.append(len(inputs[0])))
    for clipper in both(model, width=256):
        clipper.by_unit(batch, units)
        widths.clear()
        found = clipper.by_unit(batch, units).norms[300]
        assert float(found) == pytest.approx(float(nn.utils.get_total_norm(large)), 1e-4)
        assert max(widths) <= 256 and len(widths) == 11


def test_units_of_one_row_are_examples_and_bounds_may_be_by_layer():
    model, batch, units = mlp(), (torch.randn(6, 20),), torch.randperm(6)
    clipper = Clipper(model, loss_fn, {"0": 0.1, "": 2.0}, microbatch=4)
    plain, found = clipper(batch), clipper.by_unit(batch, units)
    torch.testing.assert_close((found.table, found.norms[units]), (plain.table, plain.norms))
    for rows in (3, 6):
        grads = clipper.by_unit((batch[0][:rows],), torch.zeros(rows, dtype=torch.int64)).grads()
        assert float(nn.utils.get_total_norm([grads["0.weight"], grads["0.bias"]])) == pytest.approx(0.1, 1e-4)


@pytest.mark.parametrize("fault", ["gradient", "loss"])
def test_a_row_that_is_not_finite_costs_only_its_own_unit(fault):
    model, units = mlp(), units_of([1, 1, 3, 3, 3, 40, 40])
    x, shift = torch.randn(len(units), 20), torch.zeros(len(units))
    bad = torch.tensor([False, True, False, True, False, True, False])
    rows, kept = [int((units == unit).nonzero()[0]) for unit in bad.nonzero()], ~bad[units]
    if fault == "loss":
        shift[rows] = -math.inf
    else:
        x[rows] = math.nan
    for clipper in both(model, loss=lambda m, b: loss_fn(m, b[:1]).nan_to_num() + b[1]):
        found = clipper.by_unit((x, shift), units)
        expected = clipper.by_unit((x[kept], shift[kept]), units[kept].unique(return_inverse=True)[1])
        assert torch.equal(found.norms.isfinite(), ~bad)
        torch.testing.assert_close(found.table, expected.table)


def test_an_empty_batch_gives_zeros_and_bad_units_are_refused():
    x, wrong = torch.randn(3, 20), [("int64", units) for units in ([0, 1, 2], torch.zeros(3), torch.arange(2))]
    wrong += [("no gaps", torch.tensor(units)) for units in ([0, -1, 1], [0, 2, 2], [0, 1, 10**15])]
    for clipper in both(mlp()):
        empty = clipper.by_unit((x[:0],), torch.arange(0))
        assert empty.norms.shape == (0,) and len(empty.table) and not empty.table.any()
        for words, units in wrong:
            with pytest.raises(FedsketchError, match=words):
                clipper.by_unit((x,), units)
