import math
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedsketch import FedsketchError
from fedsketch.kernels import noise, noise_copied, noise_cpu, noise_cuda
from fedsketch.kernels.noise_stream import PIECE, SPAN, cipher_at
from fedsketch.privacy.randomness import Source, add_noise, keystream
from tests import cuda_on_host

ZERO = bytes(32)
# RFC 8439, A.1 and 2.3.2: the key, the counter, the nonce, and how the block starts.
VECTORS = [
    (
        ZERO,
        0,
        bytes(12),
        "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
        "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586",
    ),
    (ZERO, 1, bytes(12), "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"),
    (bytes(31) + b"\1", 1, bytes(12), "3aeb5224ecf849929b9d828db1ced4dd832025e8018b8160b82284f3c949aa5a"),
    (b"\0\xff" + bytes(30), 2, bytes(12), "72d54dfbf12ec44b362692df94137f328fea8da73990265ec1bbbea1ae9af0ca"),
    (ZERO, 0, bytes(11) + b"\2", "c2c64d378cd536374ae204b9ef933fcd1a8b2288b3dfa49672ab765b54ee27c7"),
    (
        bytes(range(32)),
        1,
        bytes.fromhex("000000090000004a00000000"),
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e",
    ),
]
ON_CUDA = ["cuda-on-host", pytest.param("cuda", marks=pytest.mark.gpu)]
WRAP = 8 * 2**32  # the word at which the 32-bit counter ends


@pytest.fixture(params=["cpu", *ON_CUDA])
def where(request, monkeypatch):
    """The device for tensors, with the kernel under test behind it."""
    if request.param == "cpu":
        assert noise._backend("cpu") is noise_cpu
        return "cpu"
    monkeypatch.setattr(noise, "_backend", lambda _: noise_cuda)  # with no check, which would replace a wrong kernel
    if request.param == "cuda":
        return "cuda"
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    monkeypatch.setattr(noise_cuda, "_start", cuda_on_host.start)
    monkeypatch.setattr(noise_cuda, "_GRID_LIMIT", 3)  # so that the grid-stride loop runs
    return "cpu"


def words_at(key, first, count):
    return np.frombuffer(cipher_at(key, first).update(bytes(8 * count)), "<u8")


def normal(source, count, device="cpu"):
    return add_noise(torch.zeros(count, dtype=torch.float64, device=device), 1, source)


def oracle(words):
    """docs/noise.md, with the angle and the functions in extended precision."""
    high, low = words[0::2], words[1::2]
    uniform = (high.astype(np.float64) + ((low & 2047) + 0.5) / 2**11) / 2**64
    radius = np.sqrt(-2 * np.log(uniform.astype(np.longdouble)))
    angle = ((low.view(np.int64) >> 11) + np.longdouble(0.5)) / 2**52 * np.arccos(np.longdouble(-1))
    return torch.from_numpy((radius * [np.cos(angle), np.sin(angle)]).T.ravel().astype(np.float64))


def assert_same_gaussians(found, expected):
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-15, atol=1e-15)


@pytest.mark.parametrize(("key", "counter", "nonce", "block"), VECTORS)
def test_the_cpu_stream_gives_the_rfcs_vectors(key, counter, nonce, block):
    first = 8 * (counter + (int.from_bytes(nonce, "little") << 32))
    words = words_at(key, first, 8) if any(nonce) else keystream(key, first + 8)[first:]
    assert words.tobytes().hex().startswith(block)


@pytest.mark.parametrize("where", ON_CUDA, indirect=True)
@pytest.mark.parametrize(("key", "counter", "nonce", "block"), VECTORS)
def test_the_cuda_stream_gives_the_rfcs_vectors(where, key, counter, nonce, block):
    words = torch.zeros(8, dtype=torch.int64, device=where)
    first = 8 * (counter + (int.from_bytes(nonce[:4], "little") << 32))
    noise_cuda.blocks(words, key, first, int.from_bytes(nonce[4:], "little"))
    assert words.cpu().numpy().tobytes().hex().startswith(block)


def test_pieces_and_spans_join_into_one_stream():
    assert np.array_equal(keystream(ZERO, SPAN + PIECE + 3), words_at(ZERO, 0, SPAN + PIECE + 3))


def test_the_counter_carries_into_the_nonce(where):
    out = torch.zeros(SPAN + 16, dtype=torch.float64, device=where)
    noise._backend(where).add(out, out, 1.0, ZERO, WRAP - SPAN)
    assert_same_gaussians(out[-32:], oracle(np.concatenate([words_at(ZERO, at, 16) for at in (WRAP - 16, WRAP)])))
    assert not np.isin(words_at(ZERO, WRAP, 16), keystream(ZERO, 16)).any()


@given(st.text(max_size=5), st.integers(0, 40) | st.integers(PIECE - 2, PIECE + 2))
def test_gaussians_match_the_oracle(where, label, count):
    source = Source(label)
    found = normal(source, count, where)
    assert (found.dtype, found.device.type) == (torch.float64, where)
    assert_same_gaussians(found, oracle(keystream(source.key(), count + count % 2))[:count])


def test_the_series_hold_at_every_scale_and_corner_and_the_tails_end_where_stated():
    highs = [0, 2**64 - 1, *(int(2**power * part) for power in range(64) for part in (1, 1.41421, 1.41422))]
    lows = [(eighth * 2**61 + nudge) % 2**64 for eighth in range(8) for nudge in (-1, 0)]
    words = np.array([(high, low) for high in highs for low in lows], np.uint64).ravel()
    found = np.empty(len(words))
    noise_cpu._gaussians(words, found)
    assert_same_gaussians(torch.from_numpy(found), oracle(words))
    assert abs(found).max() == pytest.approx(math.sqrt(2 * 76 * math.log(2))) == pytest.approx(10.26, abs=0.005)


def test_the_noise_is_gaussian_and_independent():
    def looks_right(x):
        far = stats.binomtest(int((abs(x) > 4).sum()), len(x), 2 * stats.norm.sf(4))
        sums = [x[:200_000], *((x[:100_000] + x[lag : lag + 100_000])[::2] / 2**0.5 for lag in (1, 2 * PIECE + 1))]
        spread = stats.chi2(len(x)).cdf(x @ x)
        repeats = len(np.unique(x)) < len(x)
        return (
            not repeats and min(far.pvalue, spread, 1 - spread, *(stats.kstest(s, "norm").pvalue for s in sums)) > 1e-3
        )

    x = normal(Source("statistics"), 2 * SPAN).numpy()
    assert looks_right(x)
    assert not looks_right(0.99 * x)
    assert not looks_right(x[abs(x) < 4.2])
    assert not looks_right(np.tile(x[:SPAN], 2))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_noise_is_added_in_float64_and_rounded_once(where, dtype):
    table = torch.randn(401, 499, device=where).to(dtype).T.requires_grad_()
    before, source = table.clone(), Source("sum")
    found = add_noise(table, 0.5, source)
    assert (found.dtype, found.device, found.shape, found.requires_grad) == (dtype, table.device, table.shape, False)
    assert torch.equal(table, before)
    exact = table.double() + 0.5 * normal(source, table.numel(), where).view(table.shape)
    for side in (-math.inf, math.inf):
        neighbour = torch.nextafter(found, torch.full_like(found, side))
        assert ((found - exact).abs() <= (neighbour - exact).abs()).all()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,)])
def test_tiny_tables(where, shape):
    found = add_noise(torch.ones(shape, device=where), 2, Source("tiny"))
    assert found.shape == shape
    assert torch.equal(found.flatten(), (1 + 2 * normal(Source("tiny"), found.numel(), where)).float())


def test_threads_do_not_change_the_noise_and_nothing_large_is_held(monkeypatch):
    table = torch.zeros(3 * SPAN + 5)
    expected = add_noise(table, 1, Source("threads"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    tracemalloc.start()
    found = add_noise(table, 1, Source("threads"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert torch.equal(found, expected)
    assert 2**18 < peak < 2**21  # NumPy's memory: the threads' pieces


def test_a_device_with_no_kernel_gets_the_cpus_noise(device, monkeypatch):
    table = torch.randn(SPAN + 9)
    expected = add_noise(table, 3, Source("slow"))
    monkeypatch.setattr(noise, "_backend", lambda _: noise_copied)
    found = add_noise(table.to(device), 3, Source("slow"))
    assert found.device.type == device.type
    assert torch.equal(found.cpu(), expected)


@pytest.mark.gpu
def test_the_kernel_runs_on_torchs_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        table = torch.zeros(8 * SPAN, device="cuda")
        torch.cuda._sleep(10**8)
        found = add_noise(table.add_(100), 1, Source("stream")).cpu()
    torch.testing.assert_close(found, add_noise(table.cpu(), 1, Source("stream")))


def test_a_secret_source_has_a_new_key_each_time():
    secret, labelled = Source(), Source("")
    keys = [secret.key(), secret.key(), labelled.key(), labelled.key(), Source("other").key()]
    assert [len(key) for key in keys] == [32] * 5
    assert (len(set(keys)), keys[2]) == (4, keys[3])
    assert not torch.equal(add_noise(torch.zeros(9), 1, secret), add_noise(torch.zeros(9), 1, secret))


@pytest.mark.parametrize(
    ("dtype", "deviation"), [(torch.int64, 1), (torch.complex64, 1), (None, -1), (None, math.nan), (None, math.inf)]
)
def test_bad_input_is_refused(dtype, deviation):
    with pytest.raises(FedsketchError):
        add_noise(torch.zeros(3, dtype=dtype), deviation, Source())
