import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsketch import FedsketchError
from fedsketch.sketch import CSVec, listed_hash


def filled(vector, c=40, r=5, **options):
    sketch = CSVec(len(vector), c, r, device=vector.device, **options)
    sketch.accumulateVec(vector)
    return sketch


def whole_numbers(size, device="cpu"):
    """Sums of these are exact in float32."""
    return torch.randn(size).mul(50).round().to(device)


def oracle_table(vector, buckets, signs, c):
    rows = zip(buckets.cpu().numpy(), signs.cpu().numpy(), strict=True)
    return np.stack([np.bincount(b, s * vector.cpu().double().numpy(), c) for b, s in rows])


def oracle_medians(table, buckets, signs):
    return np.median(np.take_along_axis(table, buckets.cpu().numpy(), 1) * signs.cpu().numpy(), 0)


def only_largest(values, k):
    kept = np.zeros_like(values)
    best = np.argsort(-abs(values), kind="stable")[:k]
    kept[best] = values[best]
    return kept


def assert_is_the_sketch_of(sketch, vector, buckets, signs, k):
    table = oracle_table(vector, buckets, signs, sketch.c)
    medians, norm = oracle_medians(table, buckets, signs), math.sqrt(np.median((table**2).sum(1)))
    assert sketch.table.tolist() == table.tolist()
    assert sketch.l2estimate() == pytest.approx(norm)
    assert sketch.unSketch(k=k).tolist() == only_largest(medians, k).tolist()
    assert sketch.unSketch(epsilon=0.0731).tolist() == (medians * (abs(medians) >= 0.0731 * norm)).tolist()


def with_lists(d, c, r, blocks, device="cpu"):
    """A sketch that was assigned a hash in csvec's layout, and that hash written out for every coordinate."""
    sketch, width = CSVec(d, c, r, False, device, blocks), -(-d // blocks)
    buckets, signs = torch.randint(c, (r, width)), torch.randint(2, (r, width)) * 2.0 - 1
    sketch.buckets, sketch.signs = buckets, signs.numpy()
    if blocks > 1:
        sketch.blockOffsets, sketch.blockSigns = torch.randint(c, (blocks,)), torch.randint(2, (blocks,)) * 2 - 1
        buckets = torch.cat([(buckets + offset) % c for offset in sketch.blockOffsets], 1)[:, :d]
        signs = torch.cat([signs * sign for sign in sketch.blockSigns], 1)[:, :d]
    return sketch, buckets, signs


shapes = {
    "d": st.integers(1, 6000),
    "c": st.sampled_from([1, 7, 300]),
    "r": st.integers(1, 6),
    "share": st.floats(0, 1),
}


@given(**shapes, seed=st.integers(0, 2**64 - 1))
def test_a_sketch_does_what_its_buckets_and_signs_say(device, d, c, r, share, seed):
    vector = whole_numbers(d, device)
    sketch = filled(vector, c, r, seed=seed)
    assert_is_the_sketch_of(sketch, vector, sketch.buckets, sketch.signs, round(share * d))


@given(**shapes, blocks=st.sampled_from([1, 2, 7]))
def test_an_assigned_hash_is_followed(device, monkeypatch, d, c, r, share, blocks):
    monkeypatch.setattr(listed_hash, "_PIECE", 1000)
    (sketch, buckets, signs), vector = with_lists(d, c, r, blocks, device), whole_numbers(d, device)
    sketch.accumulateVec(vector)
    assert_is_the_sketch_of(sketch, vector, buckets, signs, round(share * d))


def test_heavy_hitters_of_both_signs_are_recovered_from_a_sum(device):
    heavy = torch.zeros(50_000, device=device)
    heavy[[3, 777, 49_999]] = torch.tensor([100.0, -80.0, 60.0], device=device)
    sketch = filled(heavy, 2000) + 0.05 * torch.randn_like(heavy)
    for recovered in (sketch.unSketch(k=3), sketch.unSketch(epsilon=0.3)):
        assert recovered.count_nonzero() == 3
        torch.testing.assert_close(recovered, heavy, atol=1, rtol=0)


@pytest.mark.parametrize(("seed", "blocks"), [(0, 1), (0, 3), (9, 1)])
def test_a_sketch_sent_as_its_parts_merges_with_its_source(seed, blocks):
    source = filled(whole_numbers(500), numBlocks=blocks, seed=seed)
    received = CSVec(500, 40, 5, doInitialize=False, device="cpu", numBlocks=blocks)
    for name in ("table", "buckets", "signs", "blockOffsets", "blockSigns"):
        setattr(received, name, torch.empty_like(getattr(source, name)))
        getattr(received, name).copy_(getattr(source, name))  # as a broadcast fills a buffer
    assert torch.equal((received + source).unSketch(k=20), 2 * source.unSketch(k=20))
    assert ("seed=0" in repr(received)) == (seed == 0)  # our own hash is recognised, and runs on the kernels


def test_a_vast_sketch_needs_no_memory_of_its_size():
    sketch = CSVec(2**40, 1000, 5, device="cpu")
    assert len(pickle.dumps(sum([sketch, sketch]))) < 25_000


def test_arithmetic_is_that_of_the_vectors_and_leaves_operands_alone(device):
    x, y = whole_numbers(500, device), whole_numbers(500, device)
    a, b = filled(x), filled(y)
    changed = copy.deepcopy(a)
    changed += b
    changed += y
    changed *= np.float32(4)
    changed /= torch.tensor(2)
    changed.accumulateTable(a.table)
    results = [(a + b, x + y), (sum([a, b, b]), x + 2 * y), (np.sum([a, b]), x + y), (sum([a]), x), (a / 2, x / 2)]
    for result, vector in [*results, (3 * a, 3 * x), (changed, 3 * x + 4 * y)]:
        assert torch.equal(result.table, filled(vector).table)
        result.zero()
        assert not result.table.any()
    assert torch.equal(a.table, filled(x).table)
    assert torch.equal(b.table, filled(y).table)


@pytest.mark.parametrize("count", [1, 3, 4])
def test_the_median_of_sketches_is_cell_by_cell_and_keeps_nan(count):
    sketches = [filled(whole_numbers(500)) for _ in range(count)]
    sketches[-1].table[2, 3] = math.nan
    np.testing.assert_array_equal(CSVec.median(sketches).table, np.median([s.table.numpy() for s in sketches], 0))


def test_a_half_table_works_and_never_overflows_in_the_conversion(device):
    vector = torch.randint(-9, 9, (500,), device=device).float()
    sketch = filled(vector)
    sketch.half_()
    sketch += vector
    assert sketch.table.dtype == torch.float16
    assert torch.equal(sketch.unSketch(k=9), filled(2 * vector).unSketch(k=9))
    sketch.float_()
    sketch.table[0, 0] = -1e5
    with pytest.raises(FedsketchError, match=r"100000.*65504"):
        sketch.half_()
    assert sketch.table[0, 0] == -1e5


def test_a_strided_table_and_a_vector_that_needs_gradients_are_taken():
    vector, sketch = whole_numbers(1000).requires_grad_(), CSVec(500, 40, 5, device="cpu")
    cells = sketch.table = torch.zeros(40, 5).T
    sketch.accumulateVec(vector[::2])
    assert torch.equal(cells, filled(vector.detach()[::2].clone()).table)


@pytest.mark.gpu
def test_a_sketch_moves_between_devices():
    for sketch in (CSVec(500, 40, 5, device="cpu"), with_lists(500, 40, 5, 2)[0]):
        sketch += whole_numbers(500)
        expected = sketch.unSketch(k=9)
        sketch.cuda_()
        assert torch.equal(sketch.unSketch(k=9), expected.cuda())
        sketch.cpu_()
        assert (sketch.device, sketch.table.device.type) == ("cpu", "cpu")


def test_pickles_and_checkpoints_keep_the_table_and_the_hash(device):
    for sketch in (CSVec(500, 40, 5, device=device, seed=3), with_lists(500, 40, 5, 3, device)[0]):
        sketch += whole_numbers(500, device)
        file = io.BytesIO()
        torch.save(sketch, file)
        with torch.serialization.safe_globals([CSVec]):
            loaded = torch.load(io.BytesIO(file.getvalue()))
        for twin in (loaded, pickle.loads(pickle.dumps(sketch))):
            assert torch.equal((twin + sketch).unSketch(k=9), 2 * sketch.unSketch(k=9))


def test_a_pickle_of_format_1_opens_and_an_unknown_format_is_refused():
    def stored(format):
        table = torch.tensor([[1.0, 2.0, 3.0]])
        state = {"format": format, "d": 7, "c": 3, "r": 1, "numBlocks": 1, "seed": 5, "table": table, "lists": {}}
        # The opcodes make an empty instance of the named class and hand it the state.
        return b"\x80\x02cfedsketch.sketch.csvec\nCSVec\n)\x81" + pickle.dumps(state, 2)[2:-1] + b"b."

    assert pickle.loads(stored(1)).unSketch(k=7).tolist() == [2, -3, -1, 2, -3, 1, -2]
    with pytest.raises(FedsketchError, match=r"format 2.*reads 1"):
        pickle.loads(stored(2))


def assigned(sketch, **lists):
    twin = copy.deepcopy(sketch)
    for name, value in lists.items():
        setattr(twin, name, value)
    return twin.unSketch(k=1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.accumulateVec(torch.ones(99)), r"\(100,\).*\(99,\)"),
        (lambda s: s.accumulateVec(torch.ones(100, device="meta")), "on cpu.*on meta"),
        (lambda s: s.accumulateVec([1.0] * 100), "not list"),
        (lambda s: s.accumulateVec(torch.ones(100, dtype=torch.complex64)), "complex64"),
        (lambda s: s.accumulateTable(torch.ones(1, 10)), r"\(3, 10\).*\(1, 10\)"),
        (lambda s: s.accumulateTable(torch.ones(3, 10, device="meta")), "on cpu.*on meta"),
        (lambda s: setattr(s, "table", torch.ones(10, 3)), r"\(3, 10\).*\(10, 3\)"),
        (lambda s: s.__iadd__(CSVec(101, 10, 3, device="cpu")), "d=100.*d=101.*shapes"),
        (lambda s: s.__iadd__(CSVec(100, 10, 3, device="meta")), "cpu.*meta.*devices"),
        (lambda s: s.__iadd__(CSVec(100, 10, 3, device="cpu", seed=1)), "seed=0.*seed=1.*hashes"),
        (lambda s: s.__iadd__(with_lists(100, 10, 3, 1)[0]), "seed=0.*assigned.*hashes"),
        (lambda s: with_lists(100, 10, 3, 1)[0] + with_lists(100, 10, 3, 1)[0], "hashes"),
        (lambda s: CSVec.median([s, CSVec(100, 10, 3, device="cpu", seed=1)]), "seed=0.*seed=1"),
        (lambda s: CSVec.median([]), "one CSVec or more"),
        (lambda s: s + 1, "not to int"),
        (lambda s: s.__imul__(math.nan), "finite number, not nan"),
        (lambda s: s.__itruediv__(0), "by zero"),
        (lambda s: s.unSketch(), "exactly one"),
        (lambda s: s.unSketch(k=1, epsilon=0.1), "exactly one"),
        (lambda s: s.unSketch(k=101), "0 to 100, not 101"),
        (lambda s: s.unSketch(k=1.5), "not 1.5"),
        (lambda s: s.unSketch(epsilon=-1), "at least 0"),
        (lambda s: (s + torch.full((100,), math.nan)).l2estimate(), "NaN"),
        (lambda s: (with_lists(100, 10, 3, 1)[0] + torch.full((100,), math.nan)).unSketch(k=1), "NaN"),
        (lambda s: assigned(s, buckets=s.buckets), "buckets but not signs"),
        (lambda s: assigned(s, buckets=s.buckets[:, :50], signs=s.signs), r"\(3, 100\), not \(3, 50\)"),
        (lambda s: assigned(s, buckets=s.buckets + 1, signs=s.signs), "0 to 9.*1 to 10"),
        (lambda s: assigned(s, buckets=s.buckets, signs=0 * s.signs), "only 1 and -1"),
        (lambda s: assigned(s, numBlocks=2, buckets=s.buckets[:, :50], signs=s.signs[:, :50]), "not blockOffsets"),
        (lambda s: assigned(s, buckets=s.buckets, signs=s.signs, blockSigns=torch.ones(2)), r"numBlocks=1.*\(2,\)"),
        (lambda s: CSVec(100, 0, 3), "c must be.*not 0"),
        (lambda s: CSVec(100, 10, 3, device="gpu"), "'gpu' is not a device"),
        (lambda s: s.cuda_("cuda:99"), "cuda:99"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    sketch = filled(whole_numbers(100), 10, 3)
    before = sketch.table.clone()
    with pytest.raises(FedsketchError, match=message):
        mistake(sketch)
    assert torch.equal(sketch.table, before)
