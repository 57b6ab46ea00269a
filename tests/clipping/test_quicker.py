"""The quicker CPU kernels give what torch's own choice gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedsketch.clipping import quicker
from fedsketch.clipping.strict import StrictClipper
from tests.oracle import Wired, assert_matches, squared_output


@pytest.fixture
def products(monkeypatch):
    """Counts oneDNN's products, which are then used at any size and on any processor."""
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("torch has no oneDNN")
    calls, forward = [], quicker._Linear.forward
    for name in ("_LEAST_PRODUCTS", "_LEAST_ROWS", "_LEAST_POOLED", "_LEAST_CHANNELS"):
        monkeypatch.setattr(quicker, name, 1)
    monkeypatch.setattr(quicker, "_onednn_beats_mkl", lambda: True)
    monkeypatch.setattr(quicker._Linear, "forward", staticmethod(lambda *args: calls.append(None) or forward(*args)))
    return calls


USES = {
    "in place": lambda m, x: m.a(m.a(x).relu_()),
    "transposed and sliced": lambda m, x: F.linear(x.mT.contiguous().mT @ m.a.weight, m.a.weight[::2], m.a.bias[::2]),
    "summed": lambda m, x: m.a(m.a(x)).sum((1, 2)),
    "checkpoint": lambda m, x: checkpoint(lambda h: m.a(m.a(h).tanh()), x, use_reentrant=False),
    "followed": lambda m, x: m.a(m.a(x).flip(0)).flip(0),
    "pooled": lambda m, x: nn.MaxPool2d(2, 1, 1)(m.a(x).view(-1, 3, 2, 3)),
}


@pytest.mark.parametrize("name", USES)
def test_a_pass_with_them_matches_the_oracle(products, name):
    assert_matches(Wired(USES[name], a=nn.Linear(6, 6)), squared_output, (torch.randn(5, 3, 6),))
    assert products


def test_the_strict_clipper_keeps_to_the_kernels_that_it_has_checked(products):
    clipper, batch = StrictClipper(nn.Linear(16, 16), squared_output, 1.0, 32), (torch.randn(5, 16),)
    assert clipper(batch).norms.gt(0).all()
    assert clipper.shape_for(batch).width == 32
    assert not products


@pytest.mark.parametrize("options", [(2,), (3, 2, 1), ((2, 3), (1, 2), 1, 2, True)])
def test_pooling_picks_the_same_places_among_ties(options):
    x, found = torch.randn(4, 16, 33, 35).round().requires_grad_(), []
    for pool in (F.max_pool2d, quicker.max_pool2d):
        out = pool(x, *options)
        found.append((out, out.stride(), *torch.autograd.grad(out.exp().sum(), x)))
    torch.testing.assert_close(*found)
