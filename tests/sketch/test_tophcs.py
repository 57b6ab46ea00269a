import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsketch import FedsketchError
from fedsketch.sketch import TopHCS
from tests.sketch.test_csvec import filled, only_largest, oracle_medians, oracle_table, whole_numbers


def worker_with(vector, h, c=40, r=5, **options):
    worker = TopHCS(len(vector), c, r, h, 1, vector.device, **options)
    worker.store(vector)
    return worker


@given(d=st.integers(1, 6000), r=st.integers(1, 5), count=st.integers(1, 4), data=st.data())
def test_top_k_sum_matches_dense_arithmetic(device, d, r, count, data):
    h, k, limit = (data.draw(st.integers(0, min(d, 30)) | st.integers(0, d)) for _ in range(3))
    vectors = [whole_numbers(d, device) for _ in range(count)]
    workers = [worker_with(vector, h, 300, r) for vector in vectors]
    exact = sum(only_largest(vector.cpu().double().numpy(), h) for vector in vectors)
    buckets, signs = workers[0].csvec.buckets, workers[0].csvec.signs
    table = oracle_table(sum(vectors).cpu() - torch.tensor(exact), buckets, signs, 300)
    expected = only_largest(exact + only_largest(oracle_medians(table, buckets, signs), limit or d), k)
    assert TopHCS.topKSum(workers, k, limit).tolist() == expected.tolist()
    assert sum(worker.topH for worker in workers).tolist() == exact.tolist()
    assert sum(worker.csvec for worker in workers).table.tolist() == table.tolist()


def test_with_no_exact_values_it_is_a_csvec(device):
    vector = torch.randn(5000, device=device)
    worker, sketch = worker_with(vector, 0), filled(vector)
    assert torch.equal(worker.csvec.table, sketch.table)
    assert torch.equal(TopHCS.topKSum([worker], 50), sketch.unSketch(k=50))


def test_a_second_vector_loses_nothing_and_zero_clears_both_parts(device):
    x, y, z = (whole_numbers(500, device) for _ in range(3))
    worker, kept = worker_with(x, 20), y.clone()
    worker.accumulateVec(y)
    worker.accumulateTable(filled(z).table)
    assert torch.equal(y, kept)
    assert worker.topH.count_nonzero() == 20
    assert torch.equal((worker.csvec + worker.topH).table, filled(x + y + z).table)
    worker.zero()
    assert not worker.topH.any() and not worker.csvec.table.any()


def test_edits_to_the_exact_values_count():
    worker = TopHCS(4, 2, 1, 2)
    worker.topH = torch.tensor([0.0, 5, 0, 0])
    worker.topH[3] = -7
    assert TopHCS.topKSum([worker], 2).tolist() == [0, 5, 0, -7]


def test_copies_and_pickles_are_independent_and_hold_no_dense_vector():
    worker = worker_with(whole_numbers(100_000), 20, seed=4)
    expected, stored, twin = TopHCS.topKSum([worker], 30), pickle.dumps(worker), copy.deepcopy(worker)
    worker.zero()
    assert len(stored) < 5000
    assert torch.equal(TopHCS.topKSum([pickle.loads(stored), twin, worker], 30), 2 * expected)


def test_a_pickle_of_format_1_opens_and_an_unknown_format_is_refused():
    def stored(format):
        state = {"format": format, "h": 1, "csvec": filled(torch.zeros(3))}
        state |= {"index": torch.tensor([1]), "value": torch.tensor([4.0])}
        return b"\x80\x02cfedsketch.sketch.tophcs\nTopHCS\n)\x81" + pickle.dumps(state, 2)[2:-1] + b"b."

    assert pickle.loads(stored(1)).topH.tolist() == [0, 4, 0]
    with pytest.raises(FedsketchError, match=r"format 2.*reads 1"):
        pickle.loads(stored(2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: w.store(torch.ones(99)), r"\(100,\).*\(99,\)"),
        (lambda w: w.store(torch.full((100,), math.nan)), "NaN"),
        (lambda w: TopHCS(100, 10, 3, 101), "h must be.*0 to 100, not 101"),
        (lambda w: TopHCS.topKSum([], 1), "one TopHCS or more"),
        (lambda w: TopHCS.topKSum([w], 101), "k must be.*not 101"),
        (lambda w: TopHCS.topKSum([w, TopHCS(100, 40, 5, 5, seed=1)], 1), "seed=0.*seed=1"),
        (lambda w: TopHCS.topKSum([w, TopHCS(99, 40, 5, 5)], 1), "d=100.*d=99"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    worker = worker_with(whole_numbers(100), 5)
    before = TopHCS.topKSum([worker], 100)
    with pytest.raises(FedsketchError, match=message):
        mistake(worker)
    assert torch.equal(TopHCS.topKSum([worker], 100), before)
