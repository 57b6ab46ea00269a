"""Under make_private an example adds what it would add alone, whatever collate_fn does with several."""

import warnings
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, default_collate

from fedsketch import Clipper, FedsketchError
from tests.on_ranks import made_private

BOUND = 0.01
LENGTHS = [3, 5, 4, 3, 5, 4, 3, 3, 5, 4, 4, 5]


def texts(lengths=LENGTHS):
    draws = torch.Generator().manual_seed(0)
    return [(torch.randint(2, 9, (length,), generator=draws).tolist(), 0) for length in lengths]


def reader():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Embedding(9, 3), nn.GRU(3, 3, batch_first=True), nn.Linear(3, 2)]).double()


def at_the_end(model, batch):
    ids, labels = batch
    return nn.functional.cross_entropy(model[2](model[1](model[0](ids.long()))[0][:, -1]), labels, reduction="none")


def masked(model, batch):
    ids, labels = (batch["ids"], batch["labels"]) if isinstance(batch, dict) else batch
    states = model[1](model[0](ids))[0] * (ids != 1)[..., None]
    return nn.functional.cross_entropy(model[2](states.sum(1)), labels, reduction="none")


def padded(rows, side="right"):
    ids = pad_sequence([torch.tensor(ids, dtype=torch.long) for ids, _ in rows], True, 1, side)
    return ids, torch.tensor([label for _, label in rows])


def padded_in_place(rows):
    longest = max(len(ids) for ids, _ in rows)
    for ids, _ in rows:
        ids += [1] * (longest - len(ids))
    return padded(rows)


def to_a_multiple(rows):
    ids, labels = padded(rows)
    return nn.functional.pad(ids, (0, -ids.shape[1] % 4), value=1), labels


def shifted_by_the_largest(rows):
    ids, labels = padded(rows)
    return (ids + labels.max() * 3) % 9, labels


class Padding(list):
    def __getitems__(self, indices):
        return list(zip(*padded([self[i] for i in indices]), strict=True))


def table_of(rows, collate, loss=at_the_end, change=lambda batch: batch, **loading):
    """The clipped sum of all the rows, and the batch that the loop got."""
    loader = DataLoader(rows, len(rows), collate_fn=collate, **loading)
    _, private = made_private(reader(), rows, None, data_loader=loader, loss_fn=loss, max_grad_norm=BOUND)
    batch = next(iter(private.data_loader))
    private.backward(change(batch))
    return private._clipped.table, batch


def clipped(batch, loss=at_the_end):
    return Clipper(reader(), loss, BOUND)(batch).table


@pytest.mark.filterwarnings("ignore:collate_fn or __getitems__ changes")
@pytest.mark.parametrize(
    ("collate", "kind", "lengths", "added"),
    [
        (padded, list, LENGTHS, 12),
        (lambda rows: padded(rows, "left"), list, LENGTHS, 12),
        (lambda rows: padded(sorted(rows, key=lambda row: -len(row[0]))), list, LENGTHS, 12),
        (lambda rows: padded([(ids[: min(len(x) for x, _ in rows)], y) for ids, y in rows]), list, LENGTHS, 1),
        (padded_in_place, list, LENGTHS, 12),
        (to_a_multiple, list, LENGTHS, 12),
        (shifted_by_the_largest, list, [4] * 12, 4),
        (default_collate, Padding, LENGTHS, 12),
        (default_collate, lambda rows: Subset(Padding(rows), range(len(rows))), LENGTHS, 12),
    ],
    ids=["right", "left", "sorted", "shortest", "in place", "multiple", "statistic", "getitems", "subset"],
)
def test_one_more_example_moves_the_sum_by_its_own_clipped_gradient(collate, kind, lengths, added):
    def data():
        return [*texts(lengths), ([2] * added, 1)]

    def torchs_own(rows):
        return next(iter(DataLoader(kind(rows), len(rows), collate_fn=collate)))

    rows = data()
    without, with_it = (table_of(kind(some), collate)[0] for some in (rows[:-1], rows))
    assert rows == data()
    alone = [clipped(torchs_own([row])) for row in rows]
    torch.testing.assert_close(with_it, sum(alone), rtol=0, atol=1e-8)
    assert (with_it - without).norm() == pytest.approx(BOUND, rel=1e-5)
    # Collated together, the others move too.
    assert (clipped(torchs_own(data())) - clipped(torchs_own(data()[:-1])) - alone[-1]).norm() > BOUND / 2


@pytest.mark.parametrize(("collate", "workers"), [(padded, 0), (padded, 1), (to_a_multiple, 0)])
def test_masked_padding_gives_the_padded_batchs_sum_and_the_loop_gets_that_batch(collate, workers):
    table, batch = table_of(texts(), collate, masked, num_workers=workers)
    assert type(batch) is tuple and all(map(torch.equal, batch, collate(texts())))
    torch.testing.assert_close(table, clipped(batch, masked), rtol=0, atol=1e-8)


def test_examples_of_one_shape_share_a_pass(monkeypatch):
    shapes, call = [], Clipper.__call__
    monkeypatch.setattr(Clipper, "__call__", lambda self, x, seed: (shapes.append(x[0].shape), call(self, x, seed))[1])
    table_of(texts(), padded)
    table_of(texts(), to_a_multiple)
    assert shapes == [(4, 3), (4, 5), (4, 4), (8, 4), (4, 8)]


def as_dict(rows):
    ids, labels = padded(rows)
    return {"labels": labels, "zeros": 0 * ids, "copy": ids.clone(), "ids": ids}


@pytest.mark.parametrize(
    ("collate", "change"),
    [
        (padded, lambda batch: [x.clone() for x in batch]),
        (padded, lambda batch: {"labels": batch[1], "ids": batch[0].int()}),
        (padded, lambda batch: namedtuple("Batch", "ids labels")(*batch)),
        (as_dict, lambda batch: (batch["ids"].clone(), batch["labels"])),
    ],
)
def test_the_loop_may_move_cast_pick_and_rename(device, collate, change):
    def moved(batch):
        return change({k: x.to(device) for k, x in batch.items()} if isinstance(batch, dict) else batch)

    expected = clipped(padded(texts()), masked)
    torch.testing.assert_close(table_of(texts(), collate, masked, moved)[0], expected, rtol=0, atol=1e-8)


def test_a_cast_in_the_loop_reaches_the_model():
    seen = set()

    def loss(model, batch):
        seen.add(batch[0].dtype)
        return at_the_end(model, batch)

    table_of(texts(), padded, loss, lambda batch: (batch[0].float(), batch[1]))
    assert seen == {torch.float32}


@pytest.mark.parametrize("change", [lambda x: x.flip(1), lambda x: x[:, :-1], lambda x: x.clamp_(max=5)])
def test_what_the_loop_computes_is_refused_only_where_it_saw_padding(change):
    def changed(batch):
        return change(batch[0]), batch[1]

    with pytest.raises(FedsketchError, match="in collate_fn or in loss_fn"):
        table_of(texts(), padded, change=changed)
    rows = texts([4] * 5)
    torch.testing.assert_close(table_of(rows, padded, change=changed)[0], clipped(changed(padded(rows))))


def test_a_picked_field_that_could_be_either_of_two_is_refused():
    def collate(rows):
        ids, labels = padded(rows)
        return ids, labels, nn.functional.pad(ids, (0, 5 - ids.shape[1]), value=1)

    with pytest.raises(FedsketchError, match="cannot be traced"):
        table_of(texts(), collate, masked, lambda batch: (batch[2], batch[1]))
    table, _ = table_of(texts(), collate, lambda model, batch: at_the_end(model, batch[:2]))
    torch.testing.assert_close(table, table_of(texts(), padded)[0])


@pytest.mark.parametrize(
    ("collate", "warns"),
    [
        (lambda x: x - x.mean(0), True),
        (lambda x: 0.7 * x + 0.3 * x.roll(int(torch.randint(1, 8, ())), 0), True),
        (lambda x: x + torch.rand(x.shape), False),
        (lambda x: x[x[:, 0].argsort()], False),
    ],
    ids=["normalised", "mixed", "noised", "sorted"],
)
def test_a_collate_fn_that_mixes_values_earns_one_warning(collate, warns):
    rows, model = list(torch.randn(8, 3)), nn.Linear(3, 1)
    loader = DataLoader(rows, 8, collate_fn=lambda rows: [collate(torch.stack(rows))])
    optimizer, private = made_private(model, rows, None, data_loader=loader, loss_fn=lambda m, batch: m(*batch))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            private.backward(next(iter(private.data_loader)))
            optimizer.step()
    assert sum("collated alone" in str(warning.message) for warning in caught) == warns


def test_a_text_of_no_tokens_adds_zero_and_a_short_one_names_the_remedy():
    with pytest.warns(UserWarning, match="length 0"):
        table, _ = table_of([([], 0), *texts(), ([], 1)], padded)
    torch.testing.assert_close(table, table_of(texts(), padded)[0])
    with pytest.raises(IndexError, match="least length"):
        table_of(texts(), padded, lambda model, batch: at_the_end(model, batch) + 0 * batch[0][:, 4])


@pytest.mark.parametrize(
    ("rows", "collate", "words"),
    [
        ([{"x": 1.0}, {"x": 1.0, "weight": 2.0}], default_collate, "'weight' is missing"),
        ([(torch.ones(2).byte(),), (torch.ones(2),)], default_collate, "one dtype"),
        ([(1,), (0.5,)], default_collate, "one dtype"),
        (texts(), lambda rows: [padded(rows)[0].T], "axis first"),
        (texts(), lambda rows: padded(rows[:4]), "one row for each"),
    ],
)
def test_examples_that_cannot_be_kept_apart_are_refused(rows, collate, words):
    with pytest.raises(FedsketchError, match=words):
        table_of(rows, collate)
