"""Models that move their examples' rows about, by shape or by the data. Those that also mix them must not be fast."""

import contextlib
import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedsketch import Clipper, FedsketchError
from fedsketch.clipping import checks
from fedsketch.clipping.strict import StrictClipper
from tests.oracle import Wired, assert_matches, squared_output, tables

EXPERTS, WIDTH = 4, 8


def wired(function, device="cpu"):
    experts = [nn.Sequential(nn.Linear(WIDTH, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, WIDTH)) for _ in range(4)]
    model = Wired(
        function, a=nn.Linear(WIDTH, WIDTH), router=nn.Linear(WIDTH, EXPERTS), experts=nn.ModuleList(experts),
        stack=torch.randn(EXPERTS, WIDTH, WIDTH) / 3, shifts=torch.randn(EXPERTS, WIDTH), v=torch.randn(WIDTH),
        conv=nn.Sequential(nn.Conv1d(5, 6, 3), nn.GroupNorm(2, 6)),
    )  # fmt: skip
    return model.to(device)


def by_masks(m, x):
    gates, chosen = m.router(x).softmax(-1).max(-1)
    out = torch.zeros_like(x)
    for i, expert in enumerate(m.experts):
        out[chosen == i] += expert(x[chosen == i]) * gates[chosen == i, None]
    return m.a(out)


def by_indices(m, x, admit=lambda rows, gates: rows):
    tokens = m.a(x).flatten(0, 1)
    gates, chosen = m.router(tokens).softmax(-1).topk(2)
    out = tokens.new_zeros(tokens.shape)
    for i in chosen.unique():
        rows = admit(torch.where((chosen == i).any(1))[0], m.router(tokens)[:, i])
        gate = (gates * (chosen == i)).sum(1, keepdim=True)[rows]
        out.index_add_(0, rows, (F.linear(tokens[rows], m.stack[i], m.shifts[i]) * m.v).tanh() * gate)
    return out.view_as(x)


def by_sorting(m, x):
    tokens = m.a(x).flatten(0, 1)
    chosen, order = m.router(tokens).argmax(1).sort()
    runs = tokens.index_select(0, order).split(chosen.bincount(minlength=EXPERTS).tolist())
    out = torch.cat([expert(run) for expert, run in zip(m.experts, runs, strict=True)]) + m.shifts[chosen]
    return out[order.argsort()].view_as(x)


def whole_examples(m, x):
    rows = (x[:, 0, 0] > 0).nonzero()[:, 0]
    return x.new_zeros(len(x), 6, 6).index_copy(0, rows, m.conv(x[rows])) + m.a(x)[:, :1, :6]


def some_tokens(m, x):
    keep, out = x[..., 0] > 0, m.a(x).clone()
    out[keep] = m.experts[0](out[keep])
    return out


def sorted_time_first(m, x):
    order = x.sum((1, 2)).argsort()
    return m.a(m.a(x).transpose(0, 1)[:, order])[:, order.argsort()].transpose(0, 1)


MOVES = {
    "experts by masks": by_masks,
    "experts by indices": by_indices,
    "experts by sorting": by_sorting,
    "experts in a checkpoint": lambda m, x: checkpoint(by_indices, m, x, use_reentrant=False),
    "experts twice": lambda m, x: by_indices(m, x + by_masks(m, x)),
    "whole examples": whole_examples,
    "some tokens": some_tokens,
    "sorted": lambda m, x: m.a(m.a(x)[(order := x.sum((1, 2)).argsort())])[order.argsort()],
    "sorted, time first": sorted_time_first,
    "time first, flattened": lambda m, x: m.a(x.transpose(0, 1).flatten(0, 1)).view(5, -1, WIDTH).transpose(0, 1),
    "reversed": lambda m, x: m.a(m.a(x).flip(0)).flip(0),
    "two views": lambda m, x: torch.mul(*m.conv(torch.cat([x, x.cos()])).chunk(2)),
    "windows first": lambda m, x: m.experts[0](torch.stack([x, -x]).flatten(0, 1) * m.v).unflatten(0, (2, -1)).sum(0),
    "batch third": lambda m, x: (m.a(x[None].transpose(1, 2)) + m.v)[0].transpose(0, 1),
}


@pytest.mark.parametrize("name", MOVES)
def test_moved_rows_match_the_oracle_on_the_fast_path(device, name):
    model, batch = wired(MOVES[name], device), (torch.randn(6, 5, WIDTH, device=device),)
    assert_matches(model, squared_output, batch, "reweight" if "indices" in name else "auto", 1.5, 2)


@pytest.mark.filterwarnings("error:.*pass of its own")
@pytest.mark.parametrize("name", ["experts by masks", "experts by sorting", "whole examples", "sorted"])
def test_each_batch_is_followed_anew(name):
    """Small batches leave experts empty, give them one example's rows, or deal the rows out evenly by chance."""
    model = wired(MOVES[name])
    clipper = Clipper(model, squared_output, 1.0)
    for size in (6, 2, 1, 3, 2, 2):
        batch = (torch.randn(size, 5, WIDTH) + 3 * torch.randn(size, 1, WIDTH),)
        torch.testing.assert_close(clipper(batch).norms, tables(model, squared_output, batch).norm(dim=1).float())


def test_the_rows_of_a_unit_are_summed_across_experts():
    model, batch, units = wired(by_indices), (torch.randn(6, 5, WIDTH),), torch.tensor([0, 1, 0, 2, 1, 1])
    expected = F.one_hot(units).T.double() @ tables(model, squared_output, batch)
    found = Clipper(model, squared_output, 1.0).by_unit(batch, units).norms
    torch.testing.assert_close(found, expected.norm(dim=1).float())


def to_the_neighbour(m, x):
    """Where an example has a large value, its rows are written to the one before it."""
    rows = (x[:, 0, 0] > 50).nonzero()[:, 0]
    return m.a(x).index_add(0, (rows - 1) % len(x), 1e-3 * m.experts[0](x[rows]))


def by_rank(m, x):
    tokens = m.a(x).flatten(0, 1)
    return (tokens * ((tokens[:, 0] > -99).cumsum(0) <= 20)[:, None]).view_as(x) + by_masks(m, x)


def by_place(m, x):
    tokens, rows = m.a(x).flatten(0, 1), (x[..., 0].flatten() > 0).nonzero()[:, 0]
    room = torch.arange(len(rows))[:, None] < 16
    return tokens.index_add(0, rows, m.experts[0](tokens[rows]) * room).view_as(x) + by_masks(m, x)


def overflow_to_another(m, x):
    tokens = m.a(x).flatten(0, 1)
    first, second = ((sign * tokens[:, 0] > 0).nonzero()[:, 0] for sign in (1, -1))
    shares = zip(m.experts, (first[:20], torch.cat([second, first[20:]])), strict=False)
    return sum(tokens.index_add(0, rows, expert(tokens[rows])) for expert, rows in shares).view_as(x)


def overflow_left_as_it_is(m, x):
    tokens = m.a(x).flatten(0, 1)
    chosen, order = (tokens[:, 0] > 0).long().sort()
    runs = zip(m.experts, tokens[order].split(chosen.bincount(minlength=2).tolist()), strict=False)
    return torch.cat([torch.cat([expert(run[:20]), run[20:]]) for expert, run in runs])[order.argsort()].view_as(x)


def ranked(ranks_of):
    def forward(m, x):
        order = x[..., 0].flatten().argsort()
        ranks = ranks_of(order)
        return (m.a(m.a(x).flatten(0, 1)[order])[ranks] * (1 + (ranks < 20))[:, None]).view_as(x)

    return forward


def dense_capacity(m, x, count=lambda m, chosen: chosen.cumsum(0)):
    """No row moves, so nothing else calls for following them."""
    chosen = F.one_hot(m.router(x).flatten(0, 1).argmax(1) // 4, 2)
    return m.a(x) * (chosen * (count(m, chosen) <= 25)).sum(1).view(len(x), -1, 1)


def capacity_for_large_batches(m, x):
    """Its count takes the turn that a constant one has in a small batch."""
    chosen = F.one_hot(m.router(x).flatten(0, 1).argmax(1) // 4, 2)
    chosen = chosen * (chosen.cumsum(0) <= 25) if len(chosen) > 25 else chosen
    return m.a(x) * chosen.sum(1).view(len(x), -1, 1) + torch.ones(5, 1).cumsum(0) / 5


def shifted(index_of):
    return lambda m, x: by_masks(m, x) + m.shifts[index_of(x > 50)]


MIXING = {
    "a capacity for large batches": capacity_for_large_batches,
    "a capacity along the second axis": lambda m, x: dense_capacity(m, x, lambda m, chosen: chosen[None].cumsum(1)[0]),
    "a capacity along the last axis": lambda m, x: dense_capacity(m, x, lambda m, chosen: chosen.T.cumsum(-1).T),
    "read at the busiest": shifted(lambda large: large[..., :4].sum((0, 1)).argsort(stable=True)[-1]),
    "read at the largest": shifted(lambda large: large.long().unique()[-1]),
    "read at a count as a list": shifted(lambda large: large.sum().unique()[0]),
    "read at the last flag": shifted(lambda large: F.pad(large.any()[None], (1, 0), value=True).nonzero()[-1, 0]),
    "a capacity with no routing": dense_capacity,
    "a capacity under no_grad": lambda m, x: dense_capacity(m, x, torch.no_grad()(lambda m, chosen: chosen.cumsum(0))),
    "a capacity with a gradient": lambda m, x: dense_capacity(m, x, lambda m, chosen: (chosen + 0 * m.v[0]).cumsum(0)),
    "a capacity after a constant count": lambda m, x: dense_capacity(m, x + torch.ones(15, 2).cumsum(0)[0, 0]),
    "a table read at a count": lambda m, x: by_masks(m, x) + torch.eye(WIDTH)[(x > 50).sum()],
    "a weight read at a count": lambda m, x: by_masks(m, x) + m.shifts[(x > 50).sum()],
    "read at the last of a running count": lambda m, x: by_masks(m, x) + m.shifts[(x > 50).flatten().cumsum(0)[-1]],
    "read at a view of a count": lambda m, x: by_masks(m, x) + m.shifts[(x > 50).sum()[None].squeeze()],
    "overflow to another expert": overflow_to_another,
    "overflow left as it is": overflow_left_as_it_is,
    "ranks by sorting twice": ranked(torch.argsort),
    "ranks by writing": ranked(lambda order: torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))),
    "switched by a count": lambda m, x: by_masks(m, x) * (1 + ((x > 50).sum() == 0)),
    "a capacity for the batch": lambda m, x: by_indices(m, x, lambda rows, _: rows[:20]),
    "the best rows of the batch": lambda m, x: by_indices(m, x, lambda rows, gates: rows[gates[rows].argsort()[:20]]),
    "a capacity by counting": by_rank,
    "a capacity by a mask": by_place,
    "divided by a count": lambda m, x: by_masks(m, x) / (1 + (x > 50).sum()),
    "written to the neighbour": to_the_neighbour,
}


@pytest.mark.parametrize("name", MIXING)
def test_mixing_that_the_first_batch_does_not_show_is_still_caught(name):
    model, harmless, mixing = wired(MIXING[name]), torch.randn(4, 5, WIDTH), torch.randn(12, 5, WIDTH)
    mixing[7, 0, 0] = 60
    clipper = Clipper(model, squared_output, 1.0)
    with pytest.warns(UserWarning, match="pass of its own"):
        norms = [clipper((x,)).norms for x in (harmless, mixing)][1]
    expected = tables(model, squared_output, (mixing,)).norm(dim=1).float()
    torch.testing.assert_close(norms, expected, rtol=5e-5, atol=1e-5)  # the large input costs float32 some digits


ALONG_TIME = {
    "a constant count": lambda x: torch.ones(x.shape[1]).cumsum(0)[:, None],
    "a count with time first": lambda x: (x[..., 0].T > 0).cumsum(0).T[..., None],
    "a sum with time first": lambda x: x.transpose(0, 1).cumsum(0).transpose(0, 1),
    "a slice from a tensor": lambda x: x.transpose(0, 1)[torch.tensor([1]) :].mean(0)[:, None],
}


@pytest.mark.filterwarnings("error:.*pass of its own")
@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("name", ALONG_TIME)
def test_work_along_time_stays_fast_though_the_batch_size_divides_the_length(name, is_strict):
    """`take` cannot be followed."""
    model = wired(lambda m, x: (hidden := m.a(x)) + ALONG_TIME[name](hidden) / 96 + torch.ones(2).take((x > 0).long()))
    batch = (torch.randn(4, 96, WIDTH),)
    clipper = StrictClipper(model, squared_output, 1.0, 32) if is_strict else Clipper(model, squared_output, 1.0)
    expected = tables(model, squared_output, batch).norm(dim=1)
    torch.testing.assert_close(clipper(batch).norms.double(), expected, rtol=1e-4, atol=0)


def bags(m, x):
    counts = x[..., 0].count_nonzero(1).tolist()
    rows = m.a(torch.cat([bag[:count] for bag, count in zip(x, counts, strict=True)])).tanh()
    return torch.stack([bag.sum(0) for bag in rows.split(counts)])


@pytest.mark.filterwarnings("ignore:.*pass of its own")
@pytest.mark.parametrize("length", [5, 6])
def test_unequal_bags_are_told_apart_though_the_first_batch_had_no_padding(length):
    model, full, padded = wired(bags), torch.randn(4, 5, WIDTH), torch.randn(4, length, WIDTH)
    padded[0, length - 4 :] = 0  # the batch's size still divides the number of rows
    clipper = Clipper(model, squared_output, 1.0)
    norms = [clipper((x,)).norms for x in (full, padded)][1]
    torch.testing.assert_close(norms, tables(model, squared_output, (padded,)).norm(dim=1).float())


def repeated(m, x):
    counts, hidden = x[:, 0, 0].long().tolist(), m.a(x)
    rows = m.experts[0](torch.stack([hidden[i] for i, count in enumerate(counts) for _ in range(count)]))
    ends = itertools.accumulate(counts, initial=0)
    return torch.stack([rows[start:end].sum(0) for start, end in itertools.pairwise(ends)])


def cut_short(m, x):
    counts = x[:, 0, 0].long().tolist()
    rows = m.a(torch.cat([bag[:count] for bag, count in zip(x, counts, strict=True)])).tanh()
    return torch.stack([bag.sum(0) for bag in rows.split(counts)])


def by_slices(rows, counts):
    return torch.stack([rows[a:b].sum(0) for a, b in itertools.pairwise([0, *counts.cumsum(0).tolist()])])


def by_a_product(rows, counts):
    ends, places = counts.cumsum(0)[:, None], torch.arange(len(rows))
    return ((places < ends) & (places >= ends - counts[:, None])).to(rows) @ rows


def at_places(m, x, counts):
    places = [5 * i + j for i, count in enumerate(counts.tolist()) for j in range(count)]
    return m.a(x.flatten(0, 1)[places])


def packed(pack, pool):
    return lambda m, x: pool(pack(m, x, counts := x[:, 0, 0].long()).tanh(), counts)


SHARES = {
    "repeated": repeated,
    "cut short": cut_short,
    "joined": packed(lambda m, x, k: m.a(torch.cat([bag[:n] for bag, n in zip(x, k, strict=True)])), by_a_product),
    "interleaved": packed(lambda m, x, k: m.experts[0](m.a(x)[:, 0].repeat_interleave(k, 0)), by_a_product),
    "slices": packed(at_places, by_slices),
    "sizes": packed(at_places, lambda rows, k: torch.stack([bag.sum(0) for bag in rows.split_with_sizes(k.tolist())])),
    "segments": packed(at_places, lambda rows, k: torch.segment_reduce(rows, "sum", lengths=k)),
    "offsets": packed(at_places, lambda rows, k: torch.segment_reduce(rows, "sum", offsets=F.pad(k.cumsum(0), (1, 0)))),
    "a product": packed(at_places, by_a_product),
}


@pytest.mark.filterwarnings("ignore:.*pass of its own")
@pytest.mark.parametrize("counts", [(3, 1, 2, 2), (2, 3, 1, 2), (2, 2, 1, 3), (1, 3, 3, 1)])
@pytest.mark.parametrize("name", SHARES)
def test_unequal_shares_are_told_apart_though_their_total_is_as_before(name, counts):
    model, (equal, unequal) = wired(SHARES[name]), torch.randn(2, 4, 5, WIDTH)
    equal[:, 0, 0], unequal[:, 0, 0] = 2, torch.tensor(counts)
    clipper = Clipper(model, squared_output, 1.0)
    norms = [clipper((x,)).norms for x in (equal, unequal)][1]
    torch.testing.assert_close(norms, tables(model, squared_output, (unequal,)).norm(dim=1).float())


def reshaped_after_use(use):
    def lookup(ids):
        found = use(ids := ids.clone())
        ids.unsqueeze_(0)
        return found

    return lookup


TABLE = torch.linspace(0, 1, 120)  # its length is a multiple of each batch size that is tried
LOOKUPS = {
    "a table": lambda ids: TABLE[ids],
    "under vmap": lambda ids: torch.vmap(lambda pair: TABLE[pair])(ids[:, None].repeat(1, 2))[:, 0],
    "repeated by keyword": lambda ids: ids.repeat_interleave(repeats=2)[::2],
    "an index that changes": reshaped_after_use(lambda ids: TABLE[ids]),
    "counts that change": lambda ids: ids + reshaped_after_use(torch.repeat_interleave)(torch.tensor([2, 3])).sum(),
}


@pytest.mark.filterwarnings("error:.*pass of its own")
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookup_by_each_examples_number_is_checked_once(name, monkeypatch):
    checked, check = [], checks.require_separate_examples
    monkeypatch.setattr(checks, "require_separate_examples", lambda *a, **k: checked.append(1) or check(*a, **k))
    model = wired(lambda m, x: m.a(x) + LOOKUPS[name]((x[:, 0, 0].abs() * 40).long() % 120)[:, None, None] / 120)
    clipper = Clipper(model, squared_output, 1.0)
    for x in torch.randn(12, 4, 5, WIDTH):
        norms = clipper((x,)).norms
    torch.testing.assert_close(norms, tables(model, squared_output, (x,)).norm(dim=1).float(), rtol=1e-4, atol=0)
    assert len(checked) == 1


IN_PYTHON = {
    "numbers": lambda x, order: torch.stack([x[i] for i in order.tolist()]),
    "tensors": lambda x, order: torch.stack([x[i] for i in order]),
    "slices": lambda x, order: torch.cat([x[i : i + 1] for i in order.tolist()]),
    "select": lambda x, order: torch.stack([x.select(0, i) for i in order.tolist()]),
    "narrow": lambda x, order: torch.cat([x.narrow(0, i, 1) for i in order.tolist()]),
    "unbind": lambda x, order: torch.stack(operator.itemgetter(*order.tolist(), 0)(list(x))[:-1]),
    "split": lambda x, order: torch.cat(operator.itemgetter(*order.tolist(), 0)(x.split(1))[:-1]),
}


@pytest.mark.filterwarnings("error:.*pass of its own")
@pytest.mark.parametrize("name", IN_PYTHON)
def test_examples_sorted_in_python_are_followed_though_the_first_batch_was_in_order(name):
    def forward(m, x):
        order, reorder = x[:, 0, 0].argsort(), IN_PYTHON[name]
        return reorder(m.experts[0](reorder(m.a(x), order)), order.argsort())

    model, shuffled = wired(forward), torch.randn(6, 5, WIDTH)
    clipper = Clipper(model, squared_output, 1.0)
    norms = [clipper((x,)).norms for x in (shuffled[shuffled[:, 0, 0].argsort()], shuffled)][1]
    torch.testing.assert_close(norms, tables(model, squared_output, (shuffled,)).norm(dim=1).float())


@pytest.mark.filterwarnings("error:.*pass of its own")
@pytest.mark.parametrize("pair", list(itertools.combinations(range(1, 5), 2)), ids=str)
def test_any_two_examples_that_python_swaps_are_followed(pair):
    def forward(m, x):
        order, reorder = x[:, 0, 0].argsort(), IN_PYTHON["numbers"]
        return reorder(m.experts[0](reorder(m.a(x), order)), order.argsort())

    model, x = wired(forward), torch.randn(6, 5, WIDTH)
    x[:, 0, 0] = torch.arange(6)
    clipper = Clipper(model, squared_output, 1.0)
    clipper((x,))
    x[list(pair)] = x[list(pair[::-1])]
    torch.testing.assert_close(clipper((x,)).norms, tables(model, squared_output, (x,)).norm(dim=1).float())


def test_positions_that_are_changed_after_their_use_keep_their_gradient():
    def forward(m, x):
        positions = F.embedding(torch.arange(4), m.shifts)
        out = m.a(x)[:, :4] + 3 * positions
        positions += 1
        return out.tanh()

    assert_matches(wired(forward), squared_output, (torch.randn(6, 5, WIDTH),), slow=True)


def among_an_experts_rows(mix):
    def forward(m, x):
        keep, out = x[..., 0] > 0, m.a(x).clone()
        rows = m.experts[0](out[keep])
        out[keep] = rows + 1e-3 * mix(rows)
        return out

    return forward


@pytest.mark.parametrize(
    "mix",
    [
        lambda rows: rows.mean(0).detach(),
        lambda rows: rows.roll(1, 0),
        lambda rows: rows.softmax(0),
        lambda rows: (rows @ rows.T).tanh() @ rows,
        lambda rows: torch.fft.fft(rows, dim=0).real if len(rows) else rows,  # a function that is not followed
    ],
)
def test_mixing_among_picked_rows_is_never_fast(mix):
    with contextlib.suppress(FedsketchError):
        assert_matches(wired(among_an_experts_rows(mix)), squared_output, (torch.randn(6, 5, WIDTH),), slow=True)


def test_a_draw_that_all_of_an_experts_rows_share_is_still_found():
    model = wired(lambda m, x: by_masks(m, x) * F.dropout(m.v, 0.5, m.training))
    with pytest.warns(UserWarning, match="share random draws"):
        Clipper(model, squared_output, 1.0)((torch.randn(6, 5, WIDTH),))


@pytest.mark.parametrize("name", ["experts by masks", "experts by indices", "sorted", "reversed"])
def test_a_strict_clipper_runs_such_examples_alone(name):
    model, batch = wired(MOVES[name]), (torch.randn(3, 5, WIDTH),)
    clipper = StrictClipper(model, squared_output, 1.0, 32)
    with pytest.warns(UserWarning, match="pass of its own"):
        assert clipper.shape_for(batch).width == 1
    torch.testing.assert_close(
        clipper(batch).norms, tables(model, squared_output, batch).norm(dim=1), rtol=1e-4, atol=0
    )
