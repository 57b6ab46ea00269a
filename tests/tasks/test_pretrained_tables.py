"""A fine-tune of a pretrained model that is kept as tables, and made again from them alone."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from fedsketch.cli import main
from tests import processes, tiny_models
from tests.tasks.test_pretrained import flags, run


@pytest.fixture
def texts(tmp_path):
    for seed, name in enumerate(["sites/a.csv", "sites/b.csv", "test.csv"]):
        tiny_models.sentences(tmp_path / name, 12, seed)
    files = {"data_dir": tmp_path / "sites", "test_data": tmp_path / "test.csv"}
    held = {"rounds": 4, "batch_size": 12, "hash_rounds": 2, "table_bits": 8, "compression": 8}
    return {"task": "csv", "text_column": "Text", **files, **held}


def rebuilt(tmp_path, *more):
    """With the clients' data and the test set gone."""
    shutil.rmtree(tmp_path / "sites", ignore_errors=True)
    (tmp_path / "test.csv").unlink(missing_ok=True)
    return main(["rebuild", str(tmp_path / "run" / "tables.safetensors"), str(tmp_path / "again"), *more])


def test_an_adapter_and_its_head_are_rebuilt_on_the_model_that_the_user_names(tmp_path, texts, capsys):
    name = tiny_models.text_encoder(tmp_path / "model")
    run(tmp_path / "run", texts | {"model": name, "label": "kind", "tune": "lora"})
    assert rebuilt(tmp_path) == 2 and "give --model" in capsys.readouterr().err
    assert rebuilt(tmp_path, "--model", name) == 0
    for file in ("model.safetensors", "pretrained/adapter_model.safetensors"):
        ours, theirs = (load_file(tmp_path / folder / file) for folder in ("again", "run"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert all(x.any() for key, x in ours.items() if "lora_B" in key)


@pytest.mark.engine
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_a_language_model_that_was_aimed_under_mpi_is_rebuilt(tmp_path, texts):
    name = tiny_models.language_model(tmp_path / "model")
    settings = texts | {"model": name, "context": 16, "method": "aimed", "noise_multiplier": 0.3, "device": "cpu"}
    command = ["mpirun", "-n", 2, sys.executable, "-m", "fedsketch.client", *flags(settings), "--out=run"]
    code, log = processes.run(command, tmp_path)
    assert code == 0, log
    assert rebuilt(tmp_path, "--model", name) == 0
    first, ours, theirs = (
        load_file(tmp_path / folder / "model.safetensors") for folder in ("model", "again/pretrained", "run/pretrained")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    assert max((theirs[key] - x).abs().max() for key, x in first.items()) > 1e-3
