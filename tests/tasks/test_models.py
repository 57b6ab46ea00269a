import gzip
import hashlib
import pickle
import struct
import tarfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from fedsketch.errors import FedsketchError
from fedsketch.reports import folder as results
from fedsketch.tasks import cifar10, mnist, models, scatter
from fedsketch.tasks.classification import cross_entropy
from fedsketch.tasks.registry import named_task
from tests import oracle


def idx(values):
    return struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape) + values.tobytes()


@pytest.fixture
def images():
    return np.random.RandomState(0).randint(256, size=(12, 28, 28), dtype=np.uint8)


@pytest.fixture
def idx_folder(tmp_path, images):
    labels = np.arange(12, dtype=np.uint8) % 10
    for prefix, part in (("train", slice(10)), ("t10k", slice(10, 12))):
        (tmp_path / f"{prefix}-images-idx3-ubyte").write_bytes(idx(images[part]))
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(idx(labels[part]))
    return tmp_path


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(scatter.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def transformed(monkeypatch):
    """The size of each batch that is transformed."""
    sizes, transform = [], scatter.transform
    monkeypatch.setattr(scatter, "transform", lambda pixels: sizes.append(len(pixels)) or transform(pixels))
    return sizes


def test_an_images_features_do_not_depend_on_the_others(images):
    together = scatter.transform(torch.tensor(images[:3]))
    torch.testing.assert_close(scatter.transform(torch.tensor(images[1:2]))[0], together[1], atol=1e-4, rtol=0)
    assert (together[0] - together[1]).abs().max() > 0.1


def test_private_features_are_computed_once_when_asked_for_and_never_stored(images, cache, transformed):
    features = scatter.Features(images, mnist.SHA256.values())
    first, second = features[np.array([5, 2])], features[np.array([2, 7, 5])]
    assert features[np.arange(0)].shape == (0, scatter.WIDTH)
    assert transformed == [2, 1]
    assert torch.equal(first, second[[2, 0]])
    torch.testing.assert_close(second, scatter.transform(torch.tensor(images[[2, 7, 5]])), atol=1e-4, rtol=1e-3)
    assert not cache.exists()


def test_public_features_come_from_the_cache_the_second_time(images, cache, transformed):
    public, index = [hashlib.sha256(idx(images)).hexdigest()], np.array([3, 1])
    first = scatter.Features(images, public)[index]
    assert torch.equal(scatter.Features(images, public)[index], first)
    assert transformed == [12]
    torch.testing.assert_close(first, scatter.Features(images, [])[index], atol=1e-4, rtol=1e-3)
    (path,) = cache.rglob("*.npy")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(FedsketchError, match=path.name):
        scatter.Features(images, public)[index]


def test_a_saved_scatter_model_runs_in_plain_torch(idx_folder, images, tmp_path):
    from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

    task = named_task("mnist", model="scatter", data_dir=idx_folder, clients=2)
    trained = task.build_model()
    nn.init.normal_(trained.weight, std=0.02)
    results.save_model(tmp_path, trained)
    head = nn.Linear(3969, 10)
    head.load_state_dict(safetensors.torch.load_file(tmp_path / results.MODEL))
    x = ScatteringTorch2D(J=2, shape=(28, 28))(torch.tensor(images[10:]) / 255)
    x = F.group_norm(x.abs().sqrt(), 27, eps=2e-3)
    logits = head(F.layer_norm((x - 0.7 * x.mean(1, keepdim=True)).flatten(1), [3969]))
    torch.testing.assert_close(logits, trained(task.test_data[0]), atol=5e-3, rtol=0)


@pytest.mark.parametrize("model", models.BUILDERS["mnist"])
def test_each_model_reads_mnists_examples(idx_folder, model):
    task = named_task("mnist", model=model, data_dir=idx_folder, clients=2)
    batches = [task.client_data(client) for client in range(2)]
    assert sorted(torch.cat([labels for _, labels in batches]).tolist()) == list(range(10))
    assert task.loss(task.build_model(), batches[0]).shape == (5,)


def test_mnist_is_downloaded_and_checked(idx_folder, monkeypatch):
    files = {name: (idx_folder / name).read_bytes() for name in mnist.SHA256}
    for name, data in files.items():
        (idx_folder / f"{name}.gz").write_bytes(gzip.compress(data))
    monkeypatch.setattr(mnist, "URL", idx_folder.as_uri())
    with pytest.raises(FedsketchError, match="checksum"):
        mnist.load(None)
    monkeypatch.setattr(mnist, "SHA256", {name: hashlib.sha256(data).hexdigest() for name, data in files.items()})
    np.testing.assert_equal(mnist.load(None), mnist.load(idx_folder))


def test_the_wide_cnn_takes_the_fast_path():
    model = models.wide_cnn().double()
    nn.init.normal_(model[-1].weight)  # a head of zeros would hide the other layers
    batch = torch.randn(3, 1, 28, 28, dtype=torch.float64), torch.arange(3)
    oracle.assert_matches(model, cross_entropy, batch, compression=13)


def test_resnet9_takes_the_fast_path():
    model, batch = models.resnet9().double(), (torch.randn(2, 3, 32, 32, dtype=torch.float64), torch.arange(2))
    assert sum(p.numel() for p in model.parameters()) == 6_573_130
    oracle.assert_matches(model, cross_entropy, batch, compression=100)


@pytest.fixture
def batches(tmp_path):
    """Two records a file. Each has its file's number as its label, and one green pixel in row 2, column 5."""
    folder = tmp_path / "unpacked" / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    for label, name in enumerate(["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]):
        record = bytearray(3073)
        record[0], record[1 + 1024 + 2 * 32 + 5] = label, 255
        (folder / f"{name}.bin").write_bytes(2 * record)
    return folder


def packed(folder, name="cifar-10-binary.tar.gz"):
    path = folder.parents[1] / name
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, folder.name)
    return path


@pytest.mark.parametrize("place", [lambda f: f, lambda f: f.parent, packed, lambda f: packed(f).parent])
def test_cifar10_loads_from_its_folder_or_archive(batches, place):
    task = named_task("cifar10", data_dir=place(batches), clients=1)
    images, labels = task.client_data(0)
    expected = torch.full((10, 3, 32, 32), -2.0)
    expected[:, 1, 2, 5] = 2
    assert torch.equal(images, expected)
    assert sorted(labels.tolist()) == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert (task.model, task.test_data[1].tolist()) == ("resnet9", [0, 0])


@pytest.mark.parametrize("place", [lambda f: f, packed])
@pytest.mark.parametrize("content", [None, b"", bytes(3072), bytes([10]) + bytes(3072)], ids=range(4))
def test_a_missing_or_damaged_batch_is_named(batches, place, content):
    path = batches / "data_batch_3.bin"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(FedsketchError, match=path.name):
        cifar10.load(place(batches))


def test_a_cut_archive_is_named(batches):
    path = packed(batches)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(FedsketchError, match=f"cannot read .*{path.name}"):
        cifar10.load(path)


@pytest.mark.parametrize("place", [lambda f: f, lambda f: f.parent, lambda f: packed(f, "cifar-10-python.tar.gz")])
def test_the_python_version_of_cifar10_is_refused(tmp_path, place):
    folder = tmp_path / "unpacked" / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    (folder / "data_batch_1").write_bytes(pickle.dumps({"labels": [0]}))
    with pytest.raises(FedsketchError, match=r"Python version.*cifar-10-binary\.tar\.gz"):
        cifar10.load(place(folder))


def test_cifar10_is_downloaded_and_checked(batches, monkeypatch):
    archive = packed(batches)
    monkeypatch.setattr(cifar10, "URL", archive.as_uri())
    with pytest.raises(FedsketchError, match="checksum"):
        cifar10.load(None)
    monkeypatch.setattr(cifar10, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
    np.testing.assert_equal(cifar10.load(None), cifar10.load(batches))
