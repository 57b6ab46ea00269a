"""Small tables of made-up patients, and runs on them that are made once for all tests."""

import contextlib
import functools
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from fedsketch.cli import main

_FOLDER = tempfile.TemporaryDirectory()
_USUAL = ["--task=csv", "--ignore=id", "--categorical=code", "--holdout=0", "--epsilon=8", "--repeatable-noise"]
LABELS = {"ill": ["--classes=no,yes"], "grade": ["--classes=low,=mid,high"], "cost": []}


def patients(rows, seed):
    draw = np.random.default_rng(seed)
    age, sex = draw.normal(50, 10, rows).round(1), draw.choice(["Male", "Female"], rows)
    score = (age - 50) / 5 + (sex == "Male") + draw.normal(0, 0.5, rows)
    columns = {
        "id": [f"{number:05}" for number in range(rows)],
        "age": np.where(draw.random(rows) < 0.2, np.nan, age),
        "sex": sex,
        "code": draw.choice(["7", "007", "428", "13", ""], rows),
        "serum": draw.choice(["None", "Zx9-private"], rows),
        "smokes": draw.choice([True, False], rows),
        "visit_date": (np.datetime64("2020-01-01") + draw.integers(0, 1000, rows)).astype(str),
        "ill": np.where(score > 0.5, "yes", "no"),
        "grade": np.array(["low", "=mid", "high"])[np.digitize(score, [-0.5, 1.5])],
        "cost": (1000 + 100 * score).round(1),
    }
    return pd.DataFrame(columns)


def write_sites(folder, frame):
    folder.mkdir(parents=True)
    frame[::2].to_csv(folder / "north.csv", index=False)
    frame[1::2].to_csv(folder / "south.csv", index=False)
    return folder


def with_label(frame, label):
    return frame.drop(columns=[name for name in LABELS if name != label])


@functools.cache
def additive_run(label):
    """Its test set lies beside it, and is not given to the run."""
    folder = Path(_FOLDER.name, label)
    sites = write_sites(folder / "sites", with_label(patients(3000, 0), label))
    with_label(patients(300, 1), label).to_csv(folder / "test.csv", index=False)
    with contextlib.redirect_stdout(io.StringIO()):
        flags = [*_USUAL, *LABELS[label], f"--label={label}", f"--data-dir={sites}", f"--out={folder / 'run'}"]
        assert main(["run", *flags]) == 0
    return folder / "run"
