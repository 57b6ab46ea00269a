import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsketch import FedsketchError
from fedsketch.queries import gradients
from fedsketch.settings import parse
from fedsketch.tasks import digits, download, fashion_mnist, idx, load_task
from fedsketch.tasks.partitions import partition
from tests.wiring import federation, train

LABELS = np.arange(2000) % 10


@given(
    kind=st.sampled_from(["iid", "dirichlet", "classes"]), clients=st.integers(5, 60), seed=st.integers(0, 99),
    alpha=st.sampled_from([1e-6, 0.1, 100]), each=st.integers(2, 10), epoch=st.integers(0, 2),
)  # fmt: skip
def test_every_example_has_exactly_one_client(kind, clients, seed, alpha, each, epoch):
    values = {
        "partition": kind,
        "clients": clients,
        "seed": seed,
        "dirichlet-alpha": alpha,
        "classes-per-client": each,
    }
    shares = partition(LABELS, parse(values), epoch)
    assert len(shares) == clients
    assert sorted(np.concatenate(list(shares))) == list(range(2000))
    if kind == "classes":
        assert {len(set(LABELS[share])) for share in shares} == {each}


@pytest.mark.parametrize("alpha", [0.1, 5])
def test_dirichlet_shares_have_the_dirichlets_variance(alpha):
    draws = [
        partition(LABELS, parse({"partition": "dirichlet", "dirichlet-alpha": alpha, "seed": s})) for s in range(60)
    ]
    shares = [np.bincount(LABELS[share], minlength=10) / 200 for draw in draws for share in draw]
    assert np.var(shares) == pytest.approx((1 / 8) * (7 / 8) / (8 * alpha + 1), rel=0.1)


@pytest.mark.parametrize("redraw", [True, False])
def test_a_redrawn_partition_changes_with_the_epoch_and_at_no_other_time(redraw, monkeypatch):
    values = {"partition": "classes", "batch-size": 720, "rounds": 6, "clients": 5, "redraw-partition": redraw}
    server, clients = federation(privacy=False, **values)
    seen, gradient = [], gradients.summed_gradient

    def watched(model, loss, batches, microbatch):
        seen.append(set(batches[0][1].tolist()))
        return gradient(model, loss, batches, microbatch)

    monkeypatch.setattr(gradients, "summed_gradient", watched)
    train(server, clients)
    rounds = [seen[5 * round : 5 * round + 5] for round in range(6)]
    assert [rounds[t] != rounds[t - 1] for t in range(1, 6)] == [False, redraw, False, redraw, False]
    assert all(sorted(label for held in round for label in held) == list(range(10)) for round in rounds)


@pytest.fixture
def files():
    """A small data set in Fashion-MNIST's format: an image's brightness gives its label."""
    contents = {}
    for prefix, count in (("train", 200), ("t10k", 50)):
        labels = (np.arange(count) % 2).astype(np.uint8)
        images = np.repeat(200 * labels, 784)
        contents[f"{prefix}-images-idx3-ubyte"] = struct.pack(">4I", 0x803, count, 28, 28) + images.tobytes()
        contents[f"{prefix}-labels-idx1-ubyte"] = struct.pack(">2I", 0x801, count) + labels.tobytes()
    return contents


@pytest.fixture
def folder(tmp_path, files):
    (tmp_path / "data").mkdir()
    for name, data in files.items():
        (tmp_path / "data" / f"{name}.gz").write_bytes(gzip.compress(data))
    return tmp_path / "data"


@pytest.mark.parametrize(("model", "parameters"), [("mlp", 407_050), ("cnn", 26_010), ("cnn-wide", 534_858)])
def test_each_model_has_its_size_and_trains_from_a_data_folder(folder, model, parameters):
    server, clients = federation(
        task="fashion-mnist", model=model, rounds=12, clients=2, data_dir=folder, repeatable_noise=True
    )
    assert server.replica.weights.numel() == parameters
    assert train(server, clients) == 1


def test_unpacked_files_load_like_packed_ones_and_may_change_afterwards(folder, files):
    packed = fashion_mnist.load(folder)
    for name, data in files.items():
        (folder / f"{name}.gz").unlink()
        (folder / name).write_bytes(data)
    unpacked = fashion_mnist.load(folder)
    for name, data in files.items():
        (folder / name).write_bytes(b"\xff" * len(data))
    np.testing.assert_equal(unpacked, packed)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "holds neither"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "cannot read"),
        (lambda path: path.write_bytes(b"<html>"), "cannot read"),
        (
            lambda path: path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:-1])),
            "not a whole IDX",
        ),
    ],
)
def test_a_damaged_file_is_named(folder, spoil, words):
    spoil(folder / "train-images-idx3-ubyte.gz")
    with pytest.raises(FedsketchError, match=words) as error:
        fashion_mnist.load(folder)
    assert "train-images" in str(error.value)


def test_a_download_is_checked_and_kept(folder, files, tmp_path, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
        monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "absent")
        monkeypatch.setattr(fashion_mnist, "URL", f"http://127.0.0.1:{mirror.server_port}")
        try:
            with pytest.raises(FedsketchError, match="checksum"):
                fashion_mnist.load(None)
            assert not list((tmp_path / "cache" / "fashion-mnist").iterdir())
            monkeypatch.setattr(fashion_mnist, "SHA256", {n: hashlib.sha256(d).hexdigest() for n, d in files.items()})
            downloaded = fashion_mnist.load(None)
        finally:
            mirror.shutdown()
    np.testing.assert_equal(downloaded, fashion_mnist.load(folder))
    np.testing.assert_equal(downloaded, fashion_mnist.load(None))  # the mirror is gone by now


def test_only_the_published_files_are_kept_unpacked_and_a_cache_is_not_needed(folder, files, tmp_path, monkeypatch):
    cache, checksums = tmp_path / "cache", {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    monkeypatch.setattr(download.platformdirs, "user_cache_path", lambda _: cache)
    assert idx.unpacked("task", folder, fashion_mnist.SHA256) == folder and not any((cache / "task").iterdir())
    assert idx.unpacked("task", folder, checksums) == cache / "task"
    assert {path.name: path.read_bytes() for path in (cache / "task").iterdir()} == files
    (cache / "a file").touch()
    assert idx.unpacked("a file", folder, checksums) == folder


def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    for ours, theirs in zip(digits._read(), load_digits(return_X_y=True), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.skipif(not fashion_mnist.DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_copy_is_found_and_has_the_checksums_of_the_download():
    assert load_task(parse({"task": "fashion-mnist"})).train_size == 60_000
    for name, checksum in fashion_mnist.SHA256.items():
        data = gzip.decompress((fashion_mnist.DEBIAN_FOLDER / f"{name}.gz").read_bytes())
        assert hashlib.sha256(data).hexdigest() == checksum
