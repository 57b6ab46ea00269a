"""The baseline of the whole run does the same work as fedsketch. Nothing here asserts a time."""

import struct
import sys

import numpy as np
import pytest
import torch

from experiments import plain_run
from experiments.processes import timed
from fedsketch import load_task


def test_the_baseline_has_the_tasks_network_and_inputs_and_learns(tmp_path):
    labels = np.arange(60, dtype=np.uint8) % 10
    images = np.repeat(255 * np.eye(28, dtype=np.uint8)[labels], 28, 1)
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 60, 28, 28) + images.tobytes())
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 60) + labels.tobytes())
    task, cpu = load_task("fashion-mnist", data_dir=tmp_path), torch.device("cpu")
    assert repr(task.build_model()) == repr(plain_run.network())
    assert plain_run.read(tmp_path, "t10k", cpu)[0].equal(task.test_data[0].flatten(1))
    history = plain_run.train(tmp_path, steps=10, size=25, eval_every=4, device=cpu)
    assert [each["step"] for each in history] == [4, 8, 10] and history[-1]["accuracy"] > 0.9


def test_a_process_that_fails_gives_no_time():
    with pytest.raises(RuntimeError, match="the cause"):
        timed([sys.executable, "-c", "raise SystemExit('the ' + 'cause')"], threads=1)
