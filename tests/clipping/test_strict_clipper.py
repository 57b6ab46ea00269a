"""The strict clipper on models that try to let one example reach another."""

import collections
import dataclasses
import functools
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsketch import Clipper, FedsketchError
from fedsketch.clipping.padding import in_full_groups
from fedsketch.clipping.ranges import RangeChecks
from fedsketch.clipping.strict import StrictClipper
from fedsketch.clipping.strict.kernels import Kernels
from fedsketch.tasks.classification import cross_entropy
from tests.oracle import Wired


def wired(forward):
    model = Wired(forward, a=nn.Linear(8, 16), b=nn.Linear(16, 4))
    model.register_buffer("gate", torch.zeros(()))
    model.frozen, model.stats = nn.Parameter(torch.zeros(()), requires_grad=False), types.SimpleNamespace(mean=0)
    return model


def around(change):
    return lambda m, x: m.b(change(m, m.a(x)).tanh())


def examples(n, device="cpu"):
    return torch.randn(n, 8, device=device), torch.randint(4, (n,), device=device)


def remember(m, h):
    m.last, earlier = h.detach().mean(), getattr(m, "last", 0)
    return h + earlier


def through_a_helper(m, h):
    m.stats.mean, earlier = h.detach().mean(1, keepdim=True)[:1], m.stats.mean
    return h + earlier


def through_a_frozen_weight(m, h):
    out = h + m.frozen
    m.frozen.data.lerp_(h.detach()[0, 0], 0.5)
    return out


def count_passes(m, h):
    return h * m.frozen.data.add_(1).clone()


def by_place(m, h):
    return h * (1 + 2**-23 * (torch.arange(len(h), device=h.device) == 5)[:, None])


# None of these mixes ordinary examples under the model's own weights and buffers.
DOUBTFUL = {
    "branch": (lambda m, h: h / 2 if h[0, 0].item() > 1e6 else h, "reads with item"),
    "branch on weights": (lambda m, h: h - h.mean(0) if m.a.bias[0] > 1e6 else h, "reads with item"),
    "branch on a buffer": (lambda m, h: h - h.mean(0) if m.gate > 1e6 else h, "reads with item"),
    "list": (lambda m, h: h * (max(h[:, 0].tolist()) < 1e6), "reads with tolist"),
    "selection": (lambda m, h: h + 0 * len(h[h > 1e6]), "selects or reorders"),
    "threshold": (lambda m, h: torch.where((h > 1e6).any(), h / 2, h), "any combines"),
    "first row": (lambda m, h: h + (h[0] - 1e6).relu(), "combines"),
    "running sum": (lambda m, h: h + (h.T.cumsum(-1).T - 1e6).relu(), "selects or reorders"),
    "neighbour": (lambda m, h: h + (h.T.logcumsumexp(-1).T - 1e6).relu(), "how _?logcumsumexp rounds"),
    "place": (by_place, "how mul rounds"),
    "state": (remember, "keeps state|mix in"),
    "gate": (lambda m, h: h + m.gate * h.mean(0), "mix in|mean combines"),
    "buffer": (lambda m, h: h + 0 * m.gate.add_(1) if h.max() > 1e6 else h, "max combines"),
    "helper": (through_a_helper, "keeps state|mix in"),
    "frozen weight": (through_a_frozen_weight, "writes to its own|mix in"),
    "counter": (count_passes, "writes to its own|mix in"),
    "a width's worth": (lambda m, h: h.masked_fill((h.repeat(1, 2) > 1e6).any(0)[:16], 0), "combines"),
    "chance of one mask": (lambda m, h: h * F.dropout(h.new_ones(16)), "share random draws|combines"),
    "chance on a weight": (lambda m, h: h + F.dropout(m.a.bias), "share random draws"),
    "chance in Python": (lambda m, h: h * (1 + 1e-9 * random.random()), "draws from NumPy or Python"),
    "chance of failure": (lambda m, h: h[:, (F.dropout(m.a.bias) > 0).long()], "may depend on random draws"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubt_is_found_without_any_real_example(name, device):
    change, reason = DOUBTFUL[name]
    model = wired(around(change)).to(device)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    clipper, (x, y) = StrictClipper(model, cross_entropy, 1.0, 32), examples(9, device)
    with pytest.warns(UserWarning, match=reason):
        assert clipper.shape_for((x[:0], y[:0])).width == 1
    if not name.startswith("chance"):
        x[4] = 1e9
        rest = [0, 1, 2, 3, 5, 6, 7, 8]
        moved = clipper((x, y)).table - clipper((x[rest], y[rest])).table
        assert (moved - clipper((x[4:5], y[4:5])).table).norm() < 1e-12
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


SEPARATE = {
    "plain": lambda m, h: h,
    "dropout": lambda m, h: F.dropout(h, 0.3),
    "noise": lambda m, h: h + torch.randn_like(h),
    "one-hot": lambda m, h: h * F.one_hot(h.argmax(1), 16),
    "own column": lambda m, h: h + h[torch.arange(len(h)), h.argmax(1)][:, None],
    "attention": lambda m, h: F.scaled_dot_product_attention(*[h.view(-1, 1, 2, 8)] * 3).flatten(1),
}


@pytest.mark.parametrize("name", SEPARATE)
def test_examples_that_keep_apart_share_a_pass(name, device):
    model, batch = wired(around(SEPARATE[name])).to(device), examples(40, device)
    clipper, state = StrictClipper(model, cross_entropy, 0.5, 32, compression=2), torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        assert clipper.shape_for(batch).width == 32
    assert torch.equal(state, torch.get_rng_state())
    if name not in ("dropout", "noise"):
        found, expected = clipper(batch, 3), Clipper(model, cross_entropy, 0.5, "naive", 2)(batch, 3)
        torch.testing.assert_close(found.table.float(), expected.table, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(found.norms.float(), expected.norms, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["chance of one mask", "chance on a weight", "dropout"])
def test_the_ordinary_clipper_shares_no_draw_either(name):
    def skipping(m, h):
        return change(m, h if torch.rand([]) < 0 else F.dropout(h, 0.1, m.training)) if m.training else h

    change = SEPARATE.get(name) or DOUBTFUL[name][0]
    with warnings.catch_warnings(record=True, action="always") as caught:
        Clipper(wired(around(skipping)), cross_entropy, 1.0)(examples(8))
    assert ["share random draws" in str(x.message) for x in caught] == [True] * (name != "dropout")


@dataclasses.dataclass(slots=True)
class Slotted:
    mean: float = 0.0


class Derived(Slotted):
    __slots__ = ()


# A new piece of state, how to read it, and how to write it in place.
STATES = {
    "array": (lambda: np.zeros(1), lambda s: s[0], lambda s, x: s.fill(x)),
    "deque": (lambda: collections.deque([0.0], 1), lambda s: s[0], lambda s, x: s.append(x)),
    "set": (lambda: {0.0}, sum, lambda s, x: s.add(x)),
    "tensor in a dict": (lambda: {"x": torch.zeros(())}, lambda s: float(s["x"]), lambda s, x: s["x"].fill_(x)),
    "slots": (Slotted, lambda s: s.mean, lambda s, x: setattr(s, "mean", x)),
    "inherited slots": (Derived, lambda s: s.mean, lambda s, x: setattr(s, "mean", x)),
    "key": (lambda: {0.0: True}, lambda s: next(iter(s)), lambda s, x: s.update({x: s.popitem()[1]})),
    "met twice": (lambda: [[[o := [0.0]]], o], lambda s: s[1][0], lambda s, x: s[1].insert(0, x)),
    "frozen, by NumPy": (lambda: nn.Parameter(torch.zeros(1), False), float, lambda s, x: np.asarray(s).fill(x)),
    "frozen, in a list": (
        lambda: [nn.Parameter(torch.zeros(1), False)],
        lambda s: s[0].item(),
        lambda s, x: s[0].data.fill_(x),
    ),
    "module in a list": (lambda: [nn.LayerNorm(1)], lambda s: s[0].bias.item(), lambda s, x: s[0].bias.data.fill_(x)),
    "list in a helper": (lambda: types.SimpleNamespace(x=[0.0]), lambda s: s.x[-1], lambda s, x: s.x.append(x)),
    "frozen": (lambda: nn.Parameter(torch.zeros(1), False), float, lambda s, x: s.data.__setitem__(0, x)),
    "frozen, as out": (lambda: nn.Parameter(torch.zeros(1), False), float, lambda s, x: torch.full([1], x, out=s.data)),
}


@pytest.mark.filterwarnings("ignore:.*correct, but slow")
@pytest.mark.parametrize("name", STATES)
def test_no_state_is_carried_from_one_example_to_the_next(name):
    make, read, write = STATES[name]
    found = []

    def change(m, h):
        found.append(read(m.state))
        write(m.state, float(h.detach().sum()))
        return h

    model = wired(around(change))
    model.state = make()
    clipper = StrictClipper(model, cross_entropy, 1.0, 32)
    clipper.shape_for(examples(1))
    found.clear()
    assert clipper(examples(5)).norms.isfinite().all() and found == [0] * 5 and read(model.state) == 0


def test_a_counter_in_an_integer_weight_keeps_examples_apart():
    model = wired(around(lambda m, h: h * m.calls.data.add_(1).clone()))
    model.calls = nn.Parameter(torch.tensor(10**6), requires_grad=False)
    with pytest.warns(UserWarning, match="writes to its own weights"):
        assert StrictClipper(model, cross_entropy, 1.0, 32).shape_for(examples(1)).width == 1


def test_made_up_weights_stay_out_of_a_models_cache():
    cached = functools.cache(lambda m: m.gate + 1)
    model = wired(around(lambda m, h: h * cached(m)))
    assert StrictClipper(model, cross_entropy, 1.0, 32).shape_for(examples(1)).width == 32
    assert cached(model) == 1


def test_plain_mixing_is_refused_only_where_a_refusal_is_allowed():
    model, batch = wired(around(lambda m, h: h - h.mean(0))), examples(4)
    with pytest.raises(FedsketchError, match="examples mix"):
        StrictClipper(model, cross_entropy, 1.0, 32).shape_for(batch, may_refuse=True)
    with pytest.warns(UserWarning, match="examples mix"):
        assert StrictClipper(model, cross_entropy, 1.0, 32)(batch).norms.isfinite().all()


@pytest.mark.parametrize("width", [1, 32])
def test_an_example_that_fails_adds_zero_and_is_logged_once(width, device, caplog):
    clipper = StrictClipper(wired(around(SEPARATE["plain"])).to(device), cross_entropy, 1.0, width)
    x, y = examples(50, device)
    bad = torch.arange(50, device=device) % 20 == 3
    found, expected = clipper((x, y + 4 * bad)), clipper((x[~bad], y[~bad]))
    assert (found.table - expected.table).norm() < 1e-12 and torch.equal(found.norms.isnan(), bad)
    assert caplog.text.count("the model fails") == 1


def test_a_model_that_fails_on_made_up_examples_still_trains():
    def loss(model, batch):
        assert (batch[0] > 5).all()
        return cross_entropy(model, batch)

    model, (x, y) = wired(around(SEPARATE["plain"])), examples(5)
    with pytest.warns(UserWarning, match="fails on made-up examples"):
        found = StrictClipper(model, loss, 1.0, 32)((x + 20, y))
    torch.testing.assert_close(found.table.float(), Clipper(model, loss, 1.0)((x + 20, y)).table)


def test_products_that_cancel_over_positions_stay_within_the_bound(device):
    """The gradient is what rounding leaves of two products that are 2^22 times its size."""
    model = nn.Linear(256, 256, bias=False).to(device)
    signs, weights = torch.tensor([1.0, -1.0], device=device)[:, None], torch.randn(256, device=device)
    clipper = StrictClipper(model, lambda m, b: (m(b[0]) * signs * weights).sum((1, 2)), 1e-3, 8)
    x = 2**22 * torch.randn(20, 1, 256, device=device) + torch.randn(20, 2, 256, device=device)
    tables = torch.stack([clipper((x[i : i + 1],)).table for i in range(20)])
    assert tables.norm(dim=1).tolist() == pytest.approx([1e-3] * 20, rel=1e-12)
    assert (clipper((x,)).table - tables.sum(0)).norm() < 1e-14


@pytest.mark.parametrize("threads", [3, 6])
def test_any_number_of_threads_leaves_an_example_its_bits(threads):
    model = nn.Sequential(nn.Linear(8, 2053), nn.Sigmoid(), nn.GELU(), nn.Linear(2053, 4))
    batch, clipper = examples(64), StrictClipper(model, cross_entropy, 1.0, 64, compression=8)
    with Kernels(threads).in_use():
        assert clipper.shape_for(batch).width == 64
        assert (clipper(batch).table - clipper(batch).table).norm() < 1e-13  # each call has its own order
        assert torch.get_num_threads() == threads


def test_groups_are_always_full_and_each_member_has_one_outcome():
    def attempt(group, count):
        assert len(group) == 4 and set(group[count:]) <= set(group[:count])
        return 1 / (not {2, 9} & set(group))

    outcomes = list(in_full_groups(list(range(10)), 4, attempt))
    assert [member for group, _ in outcomes for member in group] == list(range(10))
    assert [group for group, result in outcomes if result != 1] == [[2], [9]]
    assert {type(result) for _, result in outcomes} == {float, ZeroDivisionError}


def test_a_failed_pass_keeps_no_memory_from_the_next():
    def attempt(group, count):
        activations = torch.ones(3)
        made.append(weakref.ref(activations))
        raise IndexError

    made = []
    errors = list(in_full_groups([0, 1], 2, attempt))
    assert len(errors) == 2 and [each() for each in made] == [None] * 3


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: F.cross_entropy(x, i),
        lambda x, i: F.nll_loss(x, i, ignore_index=7),
        lambda x, i: F.embedding(i, x.T),
        lambda x, i: F.one_hot(i, 3),
        lambda x, i: x.gather(1, i[:, None]),
        lambda x, i: torch.index_select(x, dim=-1, index=i),
        lambda x, i: x[None, ..., i],
        lambda x, i: x[[0, 1], i],
        lambda x, i: F.binary_cross_entropy(i / 2, x[:, 0]),
    ],
)
def test_a_range_is_checked_before_the_kernel_is(call, device):
    x, good = torch.rand(2, 3, device=device), torch.tensor([0, 2], device=device)
    expected = call(x, good)
    with RangeChecks():
        assert torch.equal(call(x, good), expected)
        with pytest.raises(IndexError, match="got a value that is out of range"):
            call(x, good + 1)
