"""Measures the additive model on its defaults, beside models that pool the rows and have no privacy.

    python -m experiments.tables adult/ heart/ diabetes130/ --noise server shared

A folder holds `sites/`, with a CSV file for each site, and `test.csv`, which no run sees. Each TOML file in it has the
flags of a job. A folder with none gets the jobs of docs/additive.md whose label it has. The score is AUROC for two
classes, accuracy for more, and R² for a number. `private` is the run's own estimate of it, from held-out units.
"""

import argparse
import contextlib
import io
import json
import tempfile
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from sklearn import compose, ensemble, impute, linear_model, metrics, pipeline, preprocessing
from sklearn.model_selection import GridSearchCV

import fedsketch
from fedsketch import cli

Job = dict[str, Any]
_STAYS = {"person-column": "patient_nbr", "categorical": "diag_*,*_id", "epsilon": 3}
JOBS: list[Job] = [
    {"label": "income", "classes": "<=50K,>50K", "epsilon": 1},
    {"label": "disease", "classes": "no,yes", "epsilon": 3},
    {"label": "readmit30", "classes": "no,yes", "ignore": "encounter_id", **_STAYS},
    {"label": "time_in_hospital", "ignore": "encounter_id,readmit30", **_STAYS},
]


def _listed(job: Job, name: str) -> list[str]:
    return job[name].split(",") if name in job else []


def _read(path: Path) -> pandas.DataFrame:
    return pandas.read_csv(path, dtype=str, keep_default_na=False, na_values=["", "?"])


def _truth(job: Job, frame: pandas.DataFrame) -> np.ndarray:
    classes, labels = _listed(job, "classes"), frame[job["label"]]
    return (labels.map(classes.index) if classes else labels.astype(float)).to_numpy()


def _score(truth: np.ndarray, predicted: np.ndarray) -> tuple[str, float]:
    """`predicted` has a number for each row, or a probability for each row and class."""
    if predicted.ndim == 1:
        return "r2", metrics.r2_score(truth, predicted)
    if predicted.shape[1] == 2:
        return "auroc", metrics.roc_auc_score(truth, predicted[:, 1])
    return "accuracy", metrics.accuracy_score(truth, predicted.argmax(1))


def _inputs(job: Job, frame: pandas.DataFrame) -> pandas.DataFrame:
    """The job's inputs, as numbers where all their values are, and else as text."""
    left_out, columns = [job["label"], *_listed(job, "person-column"), *_listed(job, "ignore")], {}
    for name, column in frame.items():
        if not any(fnmatch(name, pattern) for pattern in left_out) and column.notna().any():
            numbers = pandas.to_numeric(column, errors="coerce")
            is_code = any(fnmatch(name, pattern) for pattern in _listed(job, "categorical"))
            columns[name] = column.fillna("") if is_code or numbers.count() < column.count() else numbers
    return pandas.DataFrame(columns)


def pooled(job: Job, train: pandas.DataFrame, test: pandas.DataFrame) -> dict[str, float]:
    """Logistic or ridge regression, with its penalty chosen by cross-validation, and boosted trees."""
    inputs, truth = _inputs(job, pandas.concat([train, test])), _truth(job, train)
    numbers = list(inputs.select_dtypes("number"))
    texts = [name for name in inputs if name not in numbers]
    scaled = pipeline.make_pipeline(impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler())
    one_hot = preprocessing.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=10)
    ranks = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=200)
    trees = {"learning_rate": 0.05, "max_depth": 4, "max_iter": 500, "early_stopping": True, "random_state": 0}
    trees_of = ensemble.HistGradientBoostingClassifier if "classes" in job else ensemble.HistGradientBoostingRegressor
    linear = (
        GridSearchCV(linear_model.LogisticRegression(max_iter=300), {"C": [0.01, 0.1, 1]}, scoring="neg_log_loss", cv=3)
        if "classes" in job
        else GridSearchCV(linear_model.Ridge(), {"alpha": [1, 10, 100]}, cv=3)
    )
    models = {
        "linear": ((one_hot, texts), (scaled, numbers), linear),
        "trees": (
            (ranks, texts),
            ("passthrough", numbers),
            trees_of(categorical_features=[*range(len(texts))] or None, **trees),
        ),
    }
    scores = {}
    for name, (*encoders, last) in models.items():
        model = pipeline.make_pipeline(compose.make_column_transformer(*encoders), last)
        model.fit(inputs[: len(train)], truth)
        predict = model.predict_proba if "classes" in job else model.predict
        scores[name] = _score(_truth(job, test), predict(inputs[len(train) :]))[1]
    return scores


def private(job: Job, sites: Path, test: pandas.DataFrame) -> dict[str, float]:
    """One run of the command, scored by `predict`."""
    with tempfile.TemporaryDirectory() as folder:
        run, log = Path(folder, "run"), io.StringIO()
        settings = {"task": "csv", **job, "data-dir": sites, "out": run}
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            failed = cli.main(["run", *(f"--{name}={value}" for name, value in settings.items())])
        if failed:
            raise SystemExit(log.getvalue())
        summary, rows = json.loads((run / "summary.json").read_text()), fedsketch.load(run).predict(test)
    classes, truth = _listed(job, "classes"), _truth(job, test)
    predicted = rows[[f"probability_{name}" for name in classes] or "prediction"].to_numpy()
    metric, score = _score(truth, predicted)
    means = (
        (predicted[:, -1].mean(), np.mean(truth == len(classes) - 1)) if classes else (predicted.mean(), truth.mean())
    )
    estimate = (summary["metrics"] or {}).get(metric)
    estimate = np.nan if estimate is None else estimate
    return {"score": score, "private": estimate, "gap": abs(estimate - score), "mean": means[0], "true mean": means[1]}


def main(argv: Sequence[str] | None = None) -> pandas.DataFrame:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--noise", nargs="+", default=["server"], choices=["server", "shared", "worker"])
    parser.add_argument("--runs", type=int, default=3)
    args, rows = parser.parse_args(argv), []
    for folder in args.folders:
        test, train = _read(folder / "test.csv"), pandas.concat(map(_read, sorted(folder.glob("sites/*.csv"))))
        jobs = [tomllib.loads(path.read_text()) for path in sorted(folder.glob("*.toml"))]
        jobs = jobs or [job for job in JOBS if job["label"] in test]
        if not jobs:
            parser.error(f"{folder} needs a TOML file that names the label")
        for job in jobs:
            baselines = pooled(job, train, test)
            for noise in args.noise:
                runs = pandas.DataFrame(
                    private(job | {"noise": noise}, folder / "sites", test) for _ in range(args.runs)
                )
                extremes = {"worst": runs["score"].min(), "largest gap": runs.pop("gap").max()}
                rows.append({"data": folder.name, "label": job["label"], "noise": noise, **runs.mean(), **extremes})
                rows[-1] |= baselines
    table = pandas.DataFrame(rows)
    print(table.to_string(index=False, float_format="{:.4f}".format))
    return table


if __name__ == "__main__":
    main()
