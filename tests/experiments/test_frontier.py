import csv

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from experiments import frontier
from fedsketch.tasks.models import mlp
from tests.wiring import toy_task


@given(st.integers(-9, 9), st.integers(-9, 9))
def test_the_chosen_rate_is_never_at_the_edge_of_those_tried(peak, first):
    tried = set()
    assert frontier.best_power(lambda power: tried.add(power) or -abs(power - peak), first) == peak
    assert {peak - 1, peak + 1} <= tried


def test_validation_examples_are_not_trained_on():
    task = frontier.load_task("digits")
    validated, tested = frontier._split(task)
    trained = torch.cat([validated.client_data(client)[0] for client in range(8)])
    assert len(trained) == validated.train_size == 1437 - len(validated.test_data[0]) < 1437
    assert len(torch.cat([trained, validated.test_data[0]]).unique(dim=0)) == 1437
    assert tested.test_data is task.test_data


@pytest.mark.parametrize("pool", frontier._POOLS)
@pytest.mark.parametrize("ratio", [64, 1000])
def test_the_smaller_model_fills_the_bytes_of_the_sketch_that_it_rivals(pool, ratio):
    model, allowed = frontier.smaller_mlp(pool, ratio), 4 * sum(p.numel() for p in mlp(784, 512).parameters()) / ratio
    assert 0.9 * allowed < sum(p.numel() for p in model.parameters()) / 2 <= allowed
    assert model(torch.zeros(3, 1, 28, 28)).shape == (3, 10)


def test_the_frontier_resumes_without_running_anything_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(frontier, "load_task", lambda *_, **__: toy_task())
    monkeypatch.setattr(frontier, "_HELD_OUT", 5)
    monkeypatch.setitem(frontier.PRESETS, "quick", frontier.Preset(2, 12, [3], {"fresh": (1, 2), "signum": (None,)}))
    flags = ["--preset=quick", "--device=cpu", f"--out={tmp_path}"]
    frontier.main(flags)
    first = (tmp_path / "frontier_quick.csv").read_text()
    rows = list(csv.DictReader(first.splitlines()))
    assert [row["seeds"] for row in rows] == list("311111")
    assert float(rows[0]["bytes"]) > float(rows[1]["bytes"]) and (tmp_path / "frontier_quick.png").is_file()
    monkeypatch.setattr(frontier.Runs, "_train", lambda *_: pytest.fail("a stored run was repeated"))
    frontier.main(flags)
    assert (tmp_path / "frontier_quick.csv").read_text() == first
