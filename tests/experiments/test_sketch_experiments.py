import csv
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments import sketch_accuracy


def test_the_scores_are_against_the_true_top_k():
    truth, recovered = torch.tensor([5.0, -4, 3, 1]), torch.tensor([7.0, -4, 0, 6])
    expected = {"recall": 2 / 3, "median_l1_error": 2, "median_l2_error": 4, "total_l2_error": 7}
    assert sketch_accuracy.score(recovered, truth, 3) == pytest.approx(expected)


def test_the_sweep_writes_a_table_a_plot_and_tensorboard_events(tmp_path, monkeypatch):
    flags = "--sources digits/mlp --steps 2 --seeds 1 --k 0.01 --c 0.05 --r 5 --h 0 1 --workers 2 --device cpu"
    monkeypatch.setattr(sys, "argv", ["sketch_accuracy", *flags.split(), f"--out={tmp_path}"])
    sketch_accuracy.main()
    rows = list(csv.DictReader((tmp_path / "sketch_accuracy.csv").read_text().splitlines()))
    plain, hybrid = (
        [float(row["recall"]) for row in rows if (row["swept"], row["sketch"]) == ("h", name)]
        for name in ("CSVec", "TopHCS")
    )
    assert 0 < plain[0] < 1
    assert hybrid == [plain[0], 1]  # with nothing kept exactly, and with everything
    events = EventAccumulator(str(tmp_path / "sketch_accuracy/digits_mlp/TopHCS")).Reload()
    assert [event.value for event in events.Scalars("recall/h")] == pytest.approx(hybrid)
    assert (tmp_path / "sketch_accuracy_digits_mlp.png").read_bytes().startswith(b"\x89PNG")
