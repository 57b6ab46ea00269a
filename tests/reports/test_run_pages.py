"""The pages of whole runs, and what tasks tell them."""

import json
import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fedsketch
from fedsketch.cli import main
from fedsketch.config.preparation import prepare
from fedsketch.engines import local
from fedsketch.problem.evaluation import Evaluation
from fedsketch.reports import page
from fedsketch.reports.page.gathering import facts_of
from fedsketch.reports.summary import guarantee
from fedsketch.settings import parse
from fedsketch.tasks.tables import coefficients, naming, raw
from fedsketch.tasks.tables.additive import effects, grid
from fedsketch.tasks.tables.header import Header
from fedsketch.tasks.tables.schema import Schema
from tests.patients import additive_run, patients, with_label, write_sites
from tests.prediction.test_predict import RELEASE
from tests.reports.test_page import Page
from tests.small_runs import datasets, trained

HOSTILE = "<script>alert(1)</script><img src=x>"


def text_of(run):
    return Page((run / "report.html").read_text(encoding="utf-8")).text


def stored(run, kind, name):
    return kind(**{key: x for key, x in tomllib.loads((run / name).read_text()).items() if key != "format"})


def outputs(predictor, rows):
    """On the scale of the effects."""
    found = predictor.predict(pd.DataFrame(rows))
    if not predictor.classes:
        return found.to_numpy()
    logs = np.log(found.iloc[:, 1:].to_numpy())
    return logs[:, 1:] - logs[:, :1] if len(predictor.classes) == 2 else logs - logs.mean(1, keepdims=True)


def assert_effects_are_the_models(predictor, columns, row):
    """A change in one column moves the prediction by the difference of its effects."""
    checked = set()
    for column in columns:
        for place, effect in enumerate(column.effects):
            pairs = [(name.strip("\u201c\u201d"), y) for name, y in effect.levels if not name.startswith(("unn", "("))]
            pairs += [*effect.curve, *([("", effect.missing)] if effect.missing is not None else [])]
            if len(pairs) > 1:
                found = outputs(predictor, [row | {column.name: str(x)} for x, _ in pairs])[:, place]
                shown = np.array([y for _, y in pairs])
                assert found - found[0] == pytest.approx(shown - shown[0], abs=0.01 * abs(shown).max() + 0.005)
                checked.add(column.name)
    return checked


@pytest.mark.parametrize("label", ["ill", "grade", "cost"])
def test_the_additive_effects_are_the_models(label):
    run = additive_run(label)
    predictor = fedsketch.load(run)
    columns = effects.describe(stored(run, Header, "columns.toml"), predictor.model).columns
    checked = assert_effects_are_the_models(predictor, columns, patients(1, 0).iloc[0].to_dict())
    assert checked >= {"age", "sex", "code", "visit_date"}
    assert [column.name for column in sorted(columns, key=lambda x: -x.importance)[:2]] == ["age", "sex"]
    text = text_of(run)
    assert "\u201cmale\u201d" in text and "unnamed #" in text and "zx9" not in text.lower()


@pytest.mark.parametrize("name", ["tables", "regression"])
def test_a_linear_models_effects_are_too(name):
    run = RELEASE / "finished" / name
    predictor, schema = fedsketch.load(run), stored(run, Schema, "schema.toml")
    predictor.model = torch.nn.Linear(schema.width, schema.target.width)
    row = pd.read_csv(RELEASE / "files/public.csv").iloc[0].to_dict()
    columns = coefficients.describe(schema, predictor.model).columns
    assert assert_effects_are_the_models(predictor, columns, row) == set(schema.features)


def test_categories_are_named_only_beyond_chance():
    def names(texts, *rest):
        return naming.names_of([raw.hash_of(text) % grid.CODES for text in texts], *rest)

    assert names(["Yes", "Zx9"], False) == ["\u201cyes\u201d", "unnamed #2"]
    assert names(["007", "Zx9"], True, ["Zx9", ""]) == ["\u201c7\u201d", "\u201cZx9\u201d"]
    columns = np.random.default_rng(0).integers(grid.CODES, size=(300, 40)).tolist()
    named = [any("unnamed" not in name for name in naming.names_of(codes, True)) for codes in columns]
    assert np.mean(named) < 0.08  # with every match accepted, it is a half


@pytest.mark.parametrize("flags", [[], ["--label=ill", "--classes=no,yes", "--noise=shared"]])
def test_describe_prints_and_charts_the_columns(tmp_path, capsys, flags):
    frame = with_label(patients(2000, 0), "ill").assign(**{"empty": "", "same": "x9z", "\x1b[2J": 1})
    usual = [f"--data-dir={write_sites(tmp_path / 'sites', frame)}", "--person-column=id", "--repeatable-noise"]
    assert main(["describe", *usual, "--epsilon=8", f"--out={tmp_path / 'run'}", *flags]) == 0
    printed = capsys.readouterr().out
    lines = {line.split()[0]: line.split()[1:] for line in reversed(printed.splitlines()) if line}
    kinds = {name: lines[name][0] for name in ("age", "sex", "visit_date", "empty", "ill")}
    assert list(kinds.values()) == ["number", "category", "date", "empty", "label" if flags else "category"]
    assert int(lines["age"][1][:-1]) == pytest.approx(20, abs=3)
    assert float(lines["age"][3][:-1]) == pytest.approx(50, abs=1.5)
    assert "\x1b" not in printed and "Zx9" not in printed
    assert "Description of the data" in (text := text_of(tmp_path / "run")) and "Median 2021-" in text
    for command in (
        ["predict", str(tmp_path / "run"), str(tmp_path / "sites/north.csv")],
        ["evaluate", str(tmp_path / "run")],
    ):
        assert main(command) == 2 and "no trained model" in capsys.readouterr().err


def test_a_test_set_only_gives_a_description_its_names(tmp_path, capsys):
    run = additive_run("ill")
    flags = [f"--data-dir={run.with_name('sites')}", f"--test-data={run.with_name('test.csv')}", f"--out={tmp_path}"]
    assert main(["describe", *flags, "--holdout=0.2"]) == 2 and "trains nothing" in capsys.readouterr().err
    assert main(["describe", *flags, "--repeatable-noise"]) == 0
    printed = capsys.readouterr()
    assert "\u201cZx9-private\u201d" in printed.out and "warning" not in printed.err
    assert "The test set's values" in text_of(tmp_path)


def test_the_budget_on_the_page_is_the_plans():
    sites = additive_run("ill").with_name("sites")
    job = prepare(parse({"task": "csv", "label": "ill", "classes": "no,yes", "data_dir": sites}), "local")
    plan, summary = job.server.setup.plan, {"held_out": None}
    *own, evaluation = facts_of(job.server.replica, job.task, job.outline, summary, None).stages
    spent = [stage.noise_multiplier**-2 for stage in plan.stages[:-1]]
    spent.insert(sum(stage.when == "before" for stage in plan.stages), plan.rounds / plan.noise_multiplier**2)
    assert [stage.share for stage in own] == pytest.approx(np.array(spent) / sum(spent), rel=0.01)
    assert all(0 < stage.epsilon < 3 for stage in own) and sum(stage.epsilon for stage in own) > 3
    assert evaluation.held_out and evaluation.epsilon == pytest.approx(guarantee(plan)["epsilon"], abs=0.01)


@pytest.mark.parametrize("model", ["additive", "linear"])
def test_a_test_set_gives_exact_metrics_and_curves_and_names_stay_text(tmp_path, model):
    def table(rows, seed):
        frame = patients(rows, seed)[["age", "sex", "ill"]].replace({"yes": HOSTILE, "Male": f"{HOSTILE}m"}).dropna()
        return frame.rename(columns={"age": f"{HOSTILE}a", "ill": f"{HOSTILE}i"})

    table(200, 1).to_csv(tmp_path / "test.csv", index=False)
    values = {"task": "csv", "model": model, "label": f"{HOSTILE}i", "classes": f"no,{HOSTILE}", "rounds": 3}
    paths = {"data_dir": write_sites(tmp_path / "sites", table(2000, 0)), "test_data": tmp_path / "test.csv"}
    job = local.run(parse(values | paths | {"out": tmp_path / "run", "epsilon": 8}))
    summary = json.loads((job.out / "summary.json").read_text())
    assert {"accuracy", "loss", "auroc", "auprc", "calibration_error"} <= summary["metrics"].keys()
    assert summary["metrics"]["loss"] == summary["history"][-1]["loss"] and summary["metrics"]["auroc"] > 0.9
    facts = facts_of(job.server.replica, job.task, replace(job.outline, sites=(f"{HOSTILE}s",)), summary, None)
    for html in ((job.out / "report.html").read_text(encoding="utf-8"), page.render(facts)):
        shown = Page(html)
        assert not {"script", "img"} & set(shown.tags) and all(f"{HOSTILE}{x}" in shown.text for x in "aim")
    assert f"{HOSTILE}s" in shown.text and "ROC curve" in text_of(job.out)


@pytest.mark.parametrize("fails", [None, (page, "render"), (Evaluation, "on_public")])
def test_no_failure_in_the_reports_loses_a_model(tmp_path, monkeypatch, caplog, fails):
    if fails:
        monkeypatch.setattr(*fails, lambda *_: 1 / 0)
    _, summary = trained(tmp_path, test_dataset=datasets(1)[0], privacy=False)
    assert (tmp_path / "model.safetensors").exists() and ("ZeroDivisionError" in caplog.text) == bool(fails)
    assert (tmp_path / "report.html").exists() == (fails != (page, "render"))
    assert ("auroc" in summary["metrics"]) == (fails != (Evaluation, "on_public"))
