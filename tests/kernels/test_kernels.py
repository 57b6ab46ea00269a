import importlib
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsketch import FedsketchError, kernels
from fedsketch.kernels import RotatedHash, cuda, derive, dispatch, reference
from tests import cuda_on_host

top_k_module = importlib.import_module("fedsketch.kernels.top_k")
keys = st.integers(0, 2**64 - 1)


@pytest.fixture(params=["cpu", "reference", "cuda-on-host", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    """The device for tensors, with the backend under test behind it, and no check that would replace it."""
    if request.param in ("cpu", "cuda"):
        assert request.param == kernels.backend(request.param).NAME
    if request.param == "cpu":
        return "cpu"
    if request.param == "cuda-on-host":
        if shutil.which("g++") is None:
            pytest.skip("needs g++")
        monkeypatch.setattr(cuda, "_start", cuda_on_host.start)
        monkeypatch.setattr(cuda, "_GRID_LIMITS", (3, 5))  # so that the grid-stride loops run
    for module in (dispatch, top_k_module):
        monkeypatch.setattr(module, "backend", lambda _: reference if request.param == "reference" else cuda)
    return "cuda" if request.param == "cuda" else "cpu"


def places(hash):
    """(rows, size) buckets and signs, in NumPy."""
    buckets, signs = zip(*(hash.locate_all(row, "cpu") for row in range(hash.rows)), strict=True)
    return torch.stack(buckets).numpy(), torch.stack(signs).numpy()


def oracle_sketch(vector, hash):
    rows = [np.bincount(b, s * vector.double().numpy(), hash.columns) for b, s in zip(*places(hash), strict=True)]
    return torch.tensor(np.stack(rows))


def oracle_estimates(table, hash):
    buckets, signs = places(hash)
    return np.take_along_axis(table.double().numpy(), buckets, 1) * signs


def assert_near(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-5, atol=1e-5 * float(expected.abs().max()))


def test_the_hash_is_the_one_in_the_wire_format():
    assert derive(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's published first output for seed 0
    bucket, sign = RotatedHash(2**40, 1000, 2, derive(7, 1)).locate(1, torch.tensor([0, 1, 999, 1000, 33_000, 2**39]))
    assert (bucket.tolist(), sign.tolist()) == ([393, 394, 392, 590, 397, 950], [1, 1, 1, 1, 1, 1])


@given(
    size=st.integers(1, 70_000),
    columns=st.sampled_from([1, 2, 7, 64, 1000, 32_769]),
    rows=st.sampled_from([1, 2, 4, 5, 11]),
    key=keys,
)
def test_sketch_and_linear_unsketch_match_the_oracle(where, size, columns, rows, key):
    hash, vector = RotatedHash(size, columns, rows, key), torch.randn(size)
    table = kernels.sketch(vector.to(where), hash)
    torch.testing.assert_close(table.cpu().double(), oracle_sketch(vector, hash), rtol=1e-4, atol=1e-3)
    assert_near(kernels.unsketch(table, hash), torch.tensor(oracle_estimates(table.cpu(), hash).mean(0)))


@given(
    size=st.integers(1, 30_000),
    columns=st.sampled_from([1, 3, 50, 999, 5000]),
    rows=st.sampled_from([1, 2, 4, 5]),
    share=st.sampled_from([0, 1e-4, 0.003, 0.05, 0.2, 0.6, 1]),
    cells=st.sampled_from(["normal", "ties", "sparse", "zeros"]),
    key=keys,
)
def test_top_k_is_exact_and_ties_go_to_the_lower_index(where, size, columns, rows, share, cells, key):
    hash, k = RotatedHash(size, columns, rows, key), round(share * size)
    table = torch.randn(rows, columns).mul(1024).round()  # whole numbers, so that float32 is exact
    table = {"normal": table, "ties": table.sign(), "sparse": table * (table > 1500), "zeros": table * 0}[cells]
    medians = np.median(oracle_estimates(table, hash), 0)
    expected = np.sort(np.argsort(-abs(medians), kind="stable")[:k])
    index, value = kernels.top_k(table.to(where), hash, k)
    assert index.tolist() == expected.tolist()
    assert value.tolist() == medians[expected].tolist()


@pytest.mark.parametrize("sampled", ["largest", "smallest"])
def test_top_k_survives_a_misleading_sample(where, monkeypatch, sampled):
    hash, table = RotatedHash(20_000, 3000, 5, 1), torch.randn(5, 3000)
    order = torch.tensor(np.argsort(-abs(np.median(oracle_estimates(table, hash), 0)), kind="stable"))
    misleading = order[:600] if sampled == "largest" else order[-600:]
    monkeypatch.setattr(top_k_module, "_sample", lambda *_: misleading.to(where))
    assert kernels.top_k(table.to(where), hash, 300)[0].tolist() == sorted(order[:300].tolist())


@given(
    size=st.integers(1, 9000),
    columns=st.sampled_from([1, 31, 32, 33, 999]),
    rows=st.sampled_from([1, 2, 4, 5]),
    threshold=st.sampled_from([0, 1e-60, 2, 2 + 1e-12, 3.5, 1e60]),
    key=keys,
)
def test_a_threshold_keeps_exactly_the_estimates_that_reach_it(where, size, columns, rows, threshold, key):
    hash, table = RotatedHash(size, columns, rows, key), torch.randn(rows, columns).mul(3).round()
    medians = np.median(oracle_estimates(table, hash), 0)
    expected = np.flatnonzero((abs(medians) >= threshold) & (medians != 0))
    index, value = kernels.at_least(table.to(where), hash, threshold)
    assert (index.tolist(), value.tolist()) == (expected.tolist(), medians[expected].tolist())


def test_more_rows_than_a_byte_can_count(where):
    hash, table = RotatedHash(70, 40, 257, 2), torch.randn(257, 40).sign() * torch.randint(5, 99, (257, 40))
    index, value = kernels.at_least(table.to(where), hash, 1)  # every row votes for every coordinate
    assert (index.tolist(), value.tolist()) == (list(range(70)), np.median(oracle_estimates(table, hash), 0).tolist())


def test_top_k_finds_coordinates_beyond_31_bits(device):
    hash, index = RotatedHash(2**31 + 999, 2**18, 5, 4), torch.tensor([7, 2**31 - 1, 2**31 + 998])
    table, value = torch.zeros(5, 2**18), torch.tensor([1.0, -2.0, 3.0])
    for row in range(5):
        bucket, sign = hash.locate(row, index)
        table[row].index_add_(0, bucket, sign * value)
    assert [x.tolist() for x in kernels.top_k(table.to(device), hash, 3)] == [index.tolist(), value.tolist()]


@pytest.mark.parametrize(("size", "k"), [(9, 0), (9, 4), (9, 9), (300_000, 1), (300_000, 5000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_largest_is_exact_and_ties_go_to_the_lower_position(device, size, k, dtype):
    values = torch.randn(size).to(dtype)  # whole numbers tie so often that the sampled bar lets too few through
    expected = np.sort(np.argsort(-abs(values.double().numpy()), kind="stable")[:k])
    assert kernels.largest(values.to(device), k).tolist() == expected.tolist()


def test_largest_reports_nan_and_a_k_out_of_range(device):
    values = torch.tensor([1.0, float("nan"), 3.0], device=device)
    with pytest.raises(FedsketchError, match="NaN"):
        kernels.largest(values, 1)
    with pytest.raises(FedsketchError, match="d=3, not 4"):
        kernels.largest(values, 4)


@given(shape=st.lists(st.sampled_from([1, 2, 5, 33, 70]), min_size=1, max_size=3), data=st.data(), key=keys)
def test_fold_and_unfold_match_the_oracle_on_any_axis_and_strides(where, shape, data, key):
    x = torch.randn(shape).permute(data.draw(st.permutations(range(len(shape)))))
    x = x[..., ::2] if data.draw(st.booleans()) else x
    dim = data.draw(st.integers(-x.dim(), x.dim() - 1))
    hash = RotatedHash(x.shape[dim], data.draw(st.integers(1, x.shape[dim])), 1, key)
    matrix = torch.stack([oracle_sketch(unit, hash)[0] for unit in torch.eye(hash.size)])
    folded = kernels.fold(x.to(where), hash, dim)
    assert_near(folded, (x.double().movedim(dim, -1) @ matrix).movedim(-1, dim))
    assert_near(
        kernels.unfold(folded, hash, dim),
        (folded.cpu().double().movedim(dim, -1) @ matrix.T).movedim(-1, dim),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_are_summed_in_at_least_float32(where, dtype):
    hash, vector = RotatedHash(9000, 203, 1, 3), torch.randn(18_000).to(dtype)[::2]
    for table in (kernels.sketch(vector.to(where), hash), kernels.fold(vector.to(where)[None], hash, 1)):
        assert table.dtype == torch.promote_types(dtype, torch.float32)
        assert_near(table, oracle_sketch(vector, hash))


def test_coordinates_beyond_32_bits_are_located(where):
    hash, table = RotatedHash(2**34, 1001, 5, 9), torch.randn(5, 1001)
    index = torch.tensor([0, 2**31 - 1, 2**31, 2**32 + 5, 2**34 - 1])
    medians = dispatch.backend(where).medians(table.to(where), hash, index.to(where))
    assert medians.tolist() == reference.medians(table, hash, index).tolist()


def test_denormal_values_are_kept(where):
    hash, vector = RotatedHash(5000, 900, 5, 3), torch.randint(-99, 99, (5000,)) * 2.0**-149
    table = kernels.sketch(vector.to(where), hash)
    assert torch.equal(table.cpu().double(), oracle_sketch(vector, hash))
    medians = np.median(oracle_estimates(table.cpu(), hash), 0)
    assert kernels.top_k(table, hash, 10)[0].tolist() == sorted(np.argsort(-abs(medians), kind="stable")[:10])


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_is_reported(where, bad):
    hash, vector = RotatedHash(1000, 100, 5, 0), torch.randn(1000)
    vector[17] = bad
    table = kernels.sketch(vector.to(where), hash)
    assert (~table.isfinite()).sum(1).tolist() == [1] * 5
    with pytest.raises(FedsketchError, match="NaN or infinity"):
        kernels.top_k(table, hash, 10)
    with pytest.raises(FedsketchError, match="NaN or infinity"):
        kernels.at_least(table, hash, 1.0)


def test_collisions_and_signs_are_as_in_a_random_hash():
    pairs = torch.tensor([[0, 16], [3, 16 * 32 + 3], [5, 40], [1, 16 * 1000], [2, 3]])
    draws = [RotatedHash(2**20, 16, 1, derive(seed, 0)).locate(0, pairs) for seed in range(4000)]
    bucket, sign = (torch.stack(x) for x in zip(*draws, strict=True))
    collide, product = bucket[..., 0] == bucket[..., 1], sign.prod(2).double()
    assert collide.double().mean(0).tolist() == pytest.approx([1 / 16] * 4 + [0], abs=0.015)
    assert product.mean(0).abs().max() < 0.06
    assert (product * collide).mean(0).abs().max() < 0.015  # what makes the estimate unbiased


def test_results_do_not_depend_on_the_number_of_threads():
    hash, vector, threads = RotatedHash(200_000, 40_000, 5, 1), torch.randn(200_000), torch.get_num_threads()
    results = []
    for count in (1, 2, threads):
        torch.set_num_threads(count)
        table = kernels.sketch(vector, hash)
        results.append((table, *kernels.top_k(table, hash, 500)))
        assert torch.get_num_threads() == count
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)


@pytest.mark.gpu
def test_cuda_kernels_run_on_the_current_stream_of_every_device():
    hash = RotatedHash(1 << 22, 1000, 5, 0)
    for index in range(torch.cuda.device_count()):
        with torch.cuda.stream(torch.cuda.Stream(index)):
            vector = torch.zeros(hash.size, device=index)
            torch.cuda._sleep(10**8)  # on another stream the kernel would run first, and see zeros
            table = kernels.sketch(vector.add_(1), hash).cpu()
        assert_near(table, oracle_sketch(torch.ones(hash.size), hash))
