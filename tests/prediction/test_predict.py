import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn import metrics

import fedsketch
from fedsketch.cli import main
from fedsketch.commands.evaluate import evaluate
from fedsketch.tasks import digits, models
from tests.patients import additive_run, patients

RELEASE = Path(__file__).parents[1] / "release/0.1.0"


def predicted(run, data, out, *flags):
    assert main(["predict", str(run), str(data), f"--out={out}", *flags]) == 0
    with out.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scored(label):
    run = additive_run(label)
    test = run.with_name("test.csv")
    return fedsketch.load(run).predict(test), pd.read_csv(test)[label], evaluate(run, {"test_data": test})


def test_risks_are_those_that_evaluate_scores():
    found, truth, scores = scored("ill")
    assert list(found) == ["prediction", "probability_no", "probability_yes"]
    assert (
        scores["auroc"] == pytest.approx(metrics.roc_auc_score(truth, found["probability_yes"]))
        and scores["auroc"] > 0.9
    )
    assert scores["auprc"] == pytest.approx(metrics.average_precision_score(truth == "yes", found["probability_yes"]))
    assert scores["accuracy"] == pytest.approx((found["prediction"] == truth).mean())
    assert scores["mean_risk"] == pytest.approx(found["probability_yes"].mean())


def test_many_classes_and_numbers_are_too():
    found, truth, scores = scored("grade")
    each = [metrics.roc_auc_score(truth == name, found[f"probability_{name}"]) for name in set(truth)]
    assert scores["auroc"] == pytest.approx(np.mean(each)) and scores["auroc"] > 0.8
    found, truth, scores = scored("cost")
    assert scores["r2"] == pytest.approx(metrics.r2_score(truth, found["prediction"]), rel=1e-5) and scores["r2"] > 0.6


def test_every_form_of_a_table_gives_the_same_result(tmp_path):
    model, frame = fedsketch.load(additive_run("ill")), patients(40, 2)
    frame.loc[3, "sex"] = "Männlich"
    frame.to_csv(tmp_path / "a.csv", index=False)
    expected = model.predict(tmp_path / "a.csv")
    read = pd.read_csv(tmp_path / "a.csv", parse_dates=["visit_date"])
    assert read["code"].dtype == float and read["serum"].isna().any()
    read.to_parquet(tmp_path / "a.parquet")
    read.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_csv(tmp_path / "b.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    reordered = read[read.columns[::-1]].drop(columns=["ill", "id"]).rename(columns=str.upper)
    for data in (read, reordered, read.convert_dtypes(), tmp_path / "a.parquet", str(tmp_path / "a.xlsx")):
        pd.testing.assert_frame_equal(model.predict(data), expected)
    pd.testing.assert_frame_equal(model.predict(tmp_path / "b.csv", encoding="cp1252"), expected)
    some = model.predict(read.iloc[[7, 3, 3]], keep="id")
    assert list(some.index) == list(some["id"]) == [7, 3, 3]
    assert list(some["probability_yes"]) == pytest.approx(list(expected["probability_yes"][[7, 3, 3]]), rel=1e-5)
    assert list(model.predict(read[:0])) == list(expected)


def test_odd_rows_keep_their_places_and_text_stays_text(tmp_path, monkeypatch):
    run = shutil.copytree(additive_run("grade"), tmp_path / "copy")
    frame = patients(8, 3).astype(str).rename(columns={"id": "=id"})
    frame["=id"] = ["007", "", "=1+1", "-5", "a;@b", "two\nlines", "+x", "last"]
    frame.iloc[1], frame.loc[2, "age"], frame.loc[3, "age"] = "", "old", "1e300"
    frame.loc[7, ["age", "sex"]] = "50", "Male"
    frame.to_csv(tmp_path / "in.csv", index=False)
    frame[7:].to_csv(tmp_path / "last.csv", index=False)
    monkeypatch.setitem(sys.modules, "pandas", None)
    rows = predicted(run, tmp_path / "in.csv", tmp_path / "out.csv", "--keep", "=id")
    assert [row["'=id"] for row in rows] == ["007", "", "'=1+1", "-5", "a;'@b", "two\nlines", "'+x", "last"]
    (last,) = predicted(run, tmp_path / "last.csv", tmp_path / "out.csv")
    assert float(rows[-1]["probability_=mid"]) == pytest.approx(float(last["probability_=mid"]), rel=1e-5)
    assert last["prediction"] == "'=mid"
    assert all(sum(map(float, list(row.values())[2:])) == pytest.approx(1) for row in rows)
    with pytest.raises(fedsketch.FedsketchError, match="install pandas"):
        fedsketch.load(run).predict(tmp_path / "in.csv")


def released(name):
    run = RELEASE / "finished" / name
    return fedsketch.load(run), json.loads((run / "summary.json").read_text())["metrics"]


def test_released_runs_give_the_scores_that_they_stored():
    test = pd.read_csv(RELEASE / "files/public.csv")
    model, stored = released("tables")
    found = model.predict(test)
    chances = [found.loc[row, f"probability_{name}"] for row, name in enumerate(test["diagnosis"])]
    assert -np.log(chances).mean() == pytest.approx(stored["loss"], rel=1e-5)
    model, stored = released("regression")
    errors = model.predict(RELEASE / "files/public.csv")["prediction"] - test["cost"]
    assert errors.abs().mean() == pytest.approx(stored["absolute_error"], rel=1e-5)
    model, stored = released("pictures")
    found = model.predict(RELEASE / "files/public")
    chances = [found.loc[row, f"probability_{name.split('/')[0]}"] for row, name in enumerate(found["file"])]
    assert -np.log(chances).mean() == pytest.approx(stored["loss"], rel=1e-5)
    one = model.predict(RELEASE / "files/public" / found["file"][1])
    assert list(one.iloc[0, 2:]) == pytest.approx(list(found.iloc[1, 2:]), rel=1e-5)


@pytest.mark.parametrize(("task", "model"), [("digits", "mlp"), ("mnist", "cnn"), ("cifar10", "resnet9")])
def test_a_built_in_task_reads_a_picture_as_it_read_its_examples(tmp_path, task, model):
    network, source = models.BUILDERS[task][model]().eval(), getattr(fedsketch.tasks, task)
    torch.nn.init.normal_(list(network.parameters())[-2], std=0.1)
    safetensors.torch.save_file(network.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "settings.toml").write_text(f'task = "{task}"\nmodel = "{model}"')
    pixels = 255 * torch.randint(2, {"digits": (8, 8), "mnist": (28, 28), "cifar10": (3, 32, 32)}[task])
    Image.fromarray(pixels.movedim(0, -1 if task == "cifar10" else 0).byte().numpy()).save(tmp_path / "a.png")
    with pytest.warns(UserWarning, match="2 such files are left out"):
        found = fedsketch.load(tmp_path).predict(tmp_path)
    expected = network(source.scale(pixels[None] * (16 / 255 if source is digits else 1.0))).softmax(1)
    assert list(found.iloc[0, 2:]) == pytest.approx(expected[0].tolist(), rel=1e-4)


@pytest.mark.parametrize(
    ("run", "words", "cause"),
    [
        ("finished/toy", "in.csv", "plain state dict"),
        ("stopped/tables", "in.csv", "--resume"),
        ("nowhere", "in.csv", "no such folder"),
        ("finished/tables", "in.csv --out in.csv", "never overwritten"),
        ("finished/tables", "in.csv --out link.csv", "never overwritten"),
        ("finished/tables", "in.csv --out scores.xlsx", "ends in .csv"),
        ("finished/tables", "in.csv --out in.csv/a.csv", "in.csv/a.csv"),
        ("finished/tables", "in.csv --keep nobody", "'nobody'"),
        ("finished/tables", "in.csv --keep prediction", "cannot be kept"),
        ("finished/tables", "absent.csv", "does not exist"),
        ("finished/tables", ".", "name its file"),
        ("finished/pictures", "in.csv", "cannot read the picture"),
        ("finished/pictures", ".", "holds no pictures"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(tmp_path, monkeypatch, capsys, run, words, cause):
    monkeypatch.chdir(tmp_path)
    Path("link.csv").symlink_to(shutil.copy(RELEASE / "files/public.csv", "in.csv"))
    assert main(["predict", str(RELEASE / run), *words.split()]) == 2
    assert cause in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [(RELEASE / "files/public.csv").read_bytes()] * 2


@pytest.mark.parametrize("line", ['task = "planted:task"', 'task = "csv"\nmodel = "planted:task"'])
def test_code_that_a_folder_names_is_not_imported(tmp_path, monkeypatch, line):
    run = shutil.copytree(RELEASE / "finished/tables", tmp_path / "run")
    (run / "planted.py").write_text("def task(): ...")
    (run / "settings.toml").write_text(f'{line}\nmethod = "planted:task"')
    monkeypatch.syspath_prepend(run)
    with pytest.raises(fedsketch.FedsketchError, match="planted:task"):
        fedsketch.load(run)
    assert "planted" not in sys.modules


def test_a_frame_that_may_have_lost_its_nones_is_warned_of(tmp_path):
    run = shutil.copytree(RELEASE / "finished/tables", tmp_path / "run")
    (run / "schema.toml").write_text((run / "schema.toml").read_text().replace('"no"', '"None"'))
    with pytest.warns(UserWarning, match="keep_default_na"):
        fedsketch.load(run).predict(pd.read_csv(RELEASE / "files/public.csv", na_values="no"))


def test_text_in_a_column_of_numbers_is_warned_of():
    frame = patients(3, 0).assign(age=["50", "about 50", "50"])
    with pytest.warns(UserWarning, match="1 cell.* 'age', in row 2"):
        fedsketch.load(additive_run("ill")).predict(frame)
