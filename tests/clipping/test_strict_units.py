"""The strict clipper under hostile weights, on batches that differ in one unit of several rows."""

import random

import pytest
import torch
from torch import nn

from fedsketch import Clipper
from fedsketch.clipping.strict import StrictClipper, units
from fedsketch.clipping.terms import Formed
from fedsketch.tasks.classification import cross_entropy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WIDTH = 32
SIZES = [1, 1, 1, 2, 2, 3, 5, 8, 20, WIDTH, WIDTH + 1, 70]


def clip(clipper, people):
    """Interleaves the people's rows at random, but keeps each person's own order."""
    owners = torch.cat([torch.full((len(rows[0]),), i) for i, rows in enumerate(people)])
    owners = owners[torch.randperm(len(owners))]
    places = owners.argsort(stable=True).argsort()
    return clipper.by_unit(tuple(torch.cat(x)[places] for x in zip(*people, strict=True)), owners, 7)


@torch.no_grad()
def choose_weights(model, draw):
    for p in model.parameters():
        rows = p.normal_(0, p[0].numel() ** -0.5).view(len(p), -1)
        kind = draw.choice(["plain", "cancelling", "cancelling", "scaled"])
        if kind == "cancelling" and rows.shape[1] > 2:
            rows[:, 0] = 2.0 ** draw.randint(10, 30)
            rows[:, 1] = -rows[:, 0]
        elif kind == "scaled":
            p *= 10 ** draw.uniform(-25, 18)


MODELS = {
    "linear": (lambda: nn.Linear(13, 3), (13,)),
    "mlp": (lambda: nn.Sequential(nn.Linear(13, 40), nn.Tanh(), nn.Linear(40, 3)), (13,)),
    "cnn": (lambda: nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)), (2, 6)),
}


def leftovers(kind, name, compression, device="cpu"):
    """How far one more person moves the sum beyond their own clipped table, in bounds."""
    (build, shape), draw, bound = MODELS[name], random.Random(f"{name} {compression}"), 0.01
    model = build().to(device)
    clipper = kind(
        model,
        cross_entropy,
        bound,
        compression=compression,
        **{"width" if kind is StrictClipper else "microbatch": WIDTH},
    )

    def person(size):
        x = torch.randn(size, *shape)
        x[:, 1] = x[:, 0]  # which the weights cancel
        return x.to(device), torch.randint(3, (size,)).to(device)

    for oddity in ["usual", "usual", "huge", "nan", "label"][: 5 if kind is StrictClipper else 2]:
        choose_weights(model, draw)
        rest, (x, y) = [person(draw.choice(SIZES)) for _ in range(10)], person(draw.choice(SIZES))
        x[-1] *= {"huge": 1e30, "nan": torch.nan}.get(oddity, 1)
        y[-1] += 1000 * (oddity == "label")
        without, within, own = (clip(clipper, people) for people in (rest, [*rest, (x, y)], [(x, y)]))
        if kind is StrictClipper:
            assert own.table.norm() <= bound * (1 + 1e-12) and not (oddity in ("nan", "label") and own.table.any())
            expected = torch.cat([without.norms, own.norms])
            torch.testing.assert_close(within.norms, expected, rtol=1e-11, atol=0, equal_nan=True)
        yield float((within.table - without.table - own.table).norm()) / bound


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("compression", [1, 2])
def test_a_unit_adds_its_own_table_and_changes_nothing_else(name, compression, device):
    assert max(leftovers(StrictClipper, name, compression, device)) < 1e-11


def test_the_ordinary_clipper_would_fail_that(monkeypatch):
    # With some versions of torch, its check takes the magnified rounding for mixing and refuses first.
    monkeypatch.setattr("fedsketch.clipping.checks.refuse_mixed_losses", lambda *_: None)
    assert max(leftovers(Clipper, "mlp", 1)) > 1e-8


def cancelling(size, scale, device):
    """Rows whose gradients are huge, and cancel in pairs but for a few that are small."""
    pairs = (size - 1) // 2
    x, g = scale * torch.randn(pairs, 64) * 2 ** (10 * torch.rand(pairs, 1)), torch.randn(pairs, 48)
    x = torch.cat([x, x, torch.randn(size - 2 * pairs, 64)])
    g = torch.cat([g, -g, torch.randn(size - 2 * pairs, 48)])
    order = torch.randperm(size)
    return x[order].to(device), g[order].to(device)


def worst_of_cancelling_rows(outputs, scale, device="cpu"):
    """How far a unit's own table is from the bound, or the sum from that of the units alone, in bounds."""
    model = nn.Linear(64, outputs).to(device)
    clipper = StrictClipper(model, lambda m, b: (m(b[0]) * b[1][:, :outputs]).sum(1), 1e-3, WIDTH)
    people = [cancelling(size, scale, device) for size in (3, 3, 3, 5, 5, 9, 9, 20, 31, 70)]
    own = torch.stack([clip(clipper, [person]).table for person in people])
    gaps = [(own.norm(dim=1) - 1e-3).abs().max(), (clip(clipper, people).table - own.sum(0)).norm()]
    return float(max(gaps)) / 1e-3


@pytest.mark.parametrize("outputs", [1, 48])  # formed rows, and rows in factors
@pytest.mark.parametrize("scale", [2.0**-6, 1.0, 2.0**20, 2.0**45])
def test_rows_that_cancel_magnify_nothing_of_another_unit(outputs, scale, device):
    assert worst_of_cancelling_rows(outputs, scale, device) < 1e-11


def test_leaving_such_rows_in_factors_would_fail_that(monkeypatch):
    monkeypatch.setattr(units, "_MOST_CANCELLING", 1e300)
    assert worst_of_cancelling_rows(48, 2.0**20) > 1e-3


def test_an_order_of_adding_that_follows_the_other_units_would_fail_that(monkeypatch):
    def joined(term, count):
        running = term.values.cumsum(0)[count - 1 :: count]
        return Formed(running.diff(dim=0, prepend=torch.zeros_like(running[:1])))

    monkeypatch.setattr(Formed, "joined", joined)
    assert worst_of_cancelling_rows(1, 2.0**45) > 1e-3


def test_every_pass_has_one_width_and_a_failure_is_only_logged(caplog):
    model, widths = nn.Linear(13, 3), set()
    clipper = StrictClipper(model, cross_entropy, 1.0, WIDTH)
    people = [(torch.randn(size, 13), torch.randint(3, (size,))) for size in SIZES]
    clipper.shape_for(people[0])
    model.register_forward_pre_hook(lambda _, inputs: widths.add(len(inputs[0])))
    for failing in (4, 11):
        people[failing][1][-1] = 1000
    found, expected = clip(clipper, people), clip(clipper, people[:4] + people[5:11])
    assert found.norms.isnan().nonzero().flatten().tolist() == [4, 11]
    assert (found.table - expected.table).norm() < 1e-12
    assert widths == {WIDTH} and caplog.text.count("the model fails") == 1
