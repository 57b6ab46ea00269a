"""Task images."""

import numpy as np
import pytest
import torch
from PIL import Image

import fedsketch
from fedsketch import FedsketchError
from fedsketch.settings import parse
from fedsketch.tasks import limits, load_task

pytestmark = pytest.mark.filterwarnings("ignore:.*the same content")
RAMP = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5


def save(path, pixels=RAMP, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


@pytest.fixture
def values(tmp_path):
    for name in ("test/Bär/1", "test/cat/1", "data/a/BA\u0308R/1", "data/a/cat/1", "data/b/cat/1"):
        save(tmp_path / f"{name}.png")
    (tmp_path / "data/a/cat/Thumbs.db").touch()
    return {"data_dir": tmp_path / "data", "test_data": tmp_path / "test"}


@pytest.mark.filterwarnings("error:.*pass of its own")
@pytest.mark.parametrize("model", ["cnn", "linear", "mlp"])
def test_classes_and_sizes_come_from_the_public_pictures(values, model):
    task = fedsketch.load_task("images", model=model, **values)
    assert (task.train_size, [task.client_data(client)[1].tolist() for client in (0, 1)]) == (3, [[0, 1], [1]])
    torch.testing.assert_close(task.client_data(1)[0], torch.tensor(RAMP)[None, None] / 127.5 - 1)
    assert fedsketch.Clipper(task.build_model(), task.loss, 1.0)(task.client_data(0)).norms.gt(0).all()


def test_deep_turned_and_transparent_pictures_read_as_they_look(values):
    folder, exif = values["data_dir"] / "b" / "cat", Image.Exif()
    exif[0x0112] = 6
    save(folder / "2.PNG", RAMP.astype(np.uint16) * 257)
    save(folder / "3.png", np.rot90(RAMP), exif=exif)
    save(folder / "4.png", np.dstack([0 * RAMP] * 3 + [255 - RAMP]))
    save(folder / "5.bmp", np.dstack([RAMP] * 3))
    pixels, _ = fedsketch.load_task("images", **values).client_data(1)
    torch.testing.assert_close(pixels, pixels[:1].expand(5, 1, 6, 8))


def test_a_node_reads_its_own_folder_with_the_servers_schema(values, tmp_path):
    (tmp_path / "own.toml").write_text('classes = ["cat", "bär"]\nheight = 5')
    declared = {"task": "images", "clients": 2, "examples": 3, "schema": tmp_path / "own.toml"}
    server = load_task(parse(declared))
    (tmp_path / "own.toml").unlink()
    node = load_task(parse({**declared, "data_dir": values["data_dir"] / "b"}), server.files, (1, 2))
    pixels, labels = node.client_data(1)
    assert (node.client_name(1), pixels.shape, labels.tolist()) == ("b", (1, 3, 5, 32), [0])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a/dog/1.png", "not among the schema's classes"),
        ("a/1.png", "out of place"),
        ("a/cat/2.heic", "is not a .png"),
        ("a/cat/2.png", "cannot read the picture"),
    ],
)
def test_a_picture_that_cannot_be_used_is_named(values, name, words):
    (values["data_dir"] / name).parent.mkdir(exist_ok=True)
    (values["data_dir"] / name).write_text("no picture")
    with pytest.raises(FedsketchError, match=words):
        fedsketch.load_task("images", **values).client_data(0)


def declared(values, schema):
    path = values["test_data"].with_name("schema.toml")
    path.write_text(f'classes = ["cat", "bär"]\nheight = 6\nwidth = 8\nchannels = 1\n{schema}')
    return fedsketch.load_task("images", data_dir=values["data_dir"], schema=path, unit="client")


def test_twelve_bits_in_a_file_of_sixteen_are_declared(values):
    save(values["data_dir"] / "b/cat/2.png", RAMP.astype(np.uint16) * 16)
    with pytest.warns(UserWarning, match="nearly black: put bits = 12 in the schema"):
        declared(values, "")
    with pytest.warns(UserWarning, match="cut off: put bits = 12"):
        declared(values, "bits = 10")
    assert torch.equal(*declared(values, "bits = 12").client_data(1)[0])


def test_unusual_tiffs_read_as_they_look_or_are_refused_with_the_cause(values):
    folder = values["data_dir"] / "b" / "cat"
    save(folder / "2.tif", 65535 - RAMP.astype(np.uint16) * 257, tiffinfo={262: 0})
    Image.fromarray(RAMP).convert("RGB").convert("LAB").save(folder / "3.tif")
    pixels, _ = declared(values, "").client_data(1)
    torch.testing.assert_close(pixels, pixels[:1].expand(3, 1, 6, 8), atol=0.02, rtol=0)
    save(folder / "4.tif", RAMP.astype(np.uint16), tiffinfo={339: 2})
    with pytest.raises(FedsketchError, match="has signed pixels"):
        declared(values, "")


def test_copies_a_truncated_picture_and_too_many_pixels_are_found_at_the_start(values, monkeypatch):
    with pytest.warns(UserWarning, match="have the same content"):
        declared(values, "")
    path = values["data_dir"] / "b/cat/1.png"
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(FedsketchError, match="cannot read the picture"):
        declared(values, "")
    monkeypatch.setattr(limits, "most_bytes", lambda: 300)
    with pytest.raises(FedsketchError, match=r"2 pictures of 8 x 6 .* lower the schema's height"):
        declared(values, "")
