import csv
import io
import json
import math
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
import tomli_w
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import TensorDataset

import fedsketch
from fedsketch.cli import main
from fedsketch.commands.compare import columns, runs
from fedsketch.federation import checkpoints
from fedsketch.reports import folder, summary
from fedsketch.reports.statement import rounded_up
from fedsketch.settings import Settings, flag_name
from tests.wiring import toy_task

RELEASE = Path(__file__).parents[1] / "release" / "0.1.0"
TOY = RELEASE / "finished" / "toy"
NO_PRIVACY = {"guarantee": "none", "epsilon": None, "delta": None}


@pytest.fixture
def store(tmp_path):
    """Writes a private run like the release's toy, with other settings and results. None unsets a setting."""

    def store(results=None, name=None, **changes):
        count = len(list(tmp_path.iterdir()))
        out = tmp_path / (name or f"run{count}")
        out.mkdir(parents=True)
        settings = tomllib.loads((TOY / "settings.toml").read_text()) | {"repeatable-noise": False}
        settings |= {flag_name(key): value for key, value in changes.items()}
        (out / "settings.toml").write_text(tomli_w.dumps({k: v for k, v in settings.items() if v is not None}))
        stored = json.loads((TOY / "summary.json").read_text()) | {"guarantee": "holds", "seconds": count}
        (out / "summary.json").write_text(json.dumps(stored | (results or {})))
        return out

    return store


@pytest.fixture
def compare(tmp_path, capsys):
    """Returns the table's rows as dicts. Standard error is left in `.err`, and the whole output in `.out`."""

    def compare(*words, paths=(tmp_path,), code=0):
        capsys.readouterr()
        assert main(["compare", *map(str, (*paths, *words))]) == code
        compare.out, compare.err = capsys.readouterr()
        if "--csv" in words:
            return list(csv.DictReader(io.StringIO(compare.out)))
        head, *rows = (re.split(r"  +", line) for line in compare.out.partition("\n\n")[0].split("\n"))
        return [dict(zip(head, row, strict=True)) for row in rows]

    return compare


@pytest.fixture
def figures(monkeypatch):
    saved, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (saved.append(self), savefig(self, *a, **k)))
    return saved


def column(rows, name):
    return [row[name] for row in rows]


def settings_in(rows):
    return list(rows[0])[: list(rows[0]).index("epsilon")]


def test_seeds_are_averaged_and_rows_sorted_by_number(store, compare):
    for seed, accuracy in enumerate((0.5, 0.6, 0.7)):
        store({"metrics": {"accuracy": accuracy}, "upload_bytes": 100 * (seed + 1)}, seed=seed, compression=10.0)
    store({"metrics": {"accuracy": 0.9}}, name="deep/er", compression=4.0)
    assert [list(row.values()) for row in compare()] == [
        ["4", "3", "1", "0.9000", "252B", "388B", "3.20kB"],
        ["10", "3", "3", "0.6000 +/- 0.1", "200B", "388B", "2.94kB"],
    ]
    assert "for each example, at delta 1e-05, with server noise" in compare.out and not compare.err
    one, three = compare("--csv")
    assert (one["accuracy_std"], three["seeds"], float(three["total_bytes"])) == ("", "0 1 2", 5 * 588)
    assert [float(three[f"accuracy_{x}"]) for x in ("mean", "std")] == pytest.approx([0.6, 0.1])


def test_settings_without_effect_split_nothing(store, compare):
    store(task="mnist")
    store(task="mnist", seed=1, device="cuda", eval_every=5, microbatch=3, timeout=5.0, checkpoint_every=2)
    store(task="mnist", seed=2, data_dir="/cache", dirichlet_alpha=9.0, classes_per_client=5, weight_decay=None)
    store(NO_PRIVACY, task="mnist", privacy=False, epsilon=None)
    store(NO_PRIVACY, task="mnist", privacy=False, epsilon=None, seed=1, delta=0.1, repeatable_noise=True)
    rows = compare()
    assert (settings_in(rows), column(rows, "epsilon"), column(rows, "runs")) == ([], ["none", "3"], ["2", "3"])


@pytest.mark.parametrize(
    ("shared", "name", "value"),
    [
        ({}, "lr", 0.201),
        ({}, "bits", 8),
        ({}, "momentum", 0.0),
        ({}, "noise", "worker"),
        ({}, "delta", 1e-7),
        ({}, "clip_quantile", 0.5),
        ({}, "of_a_later_release", [1, 2]),
        ({"task": "csv"}, "data_dir", "/other"),
        ({"partition": "dirichlet"}, "dirichlet_alpha", 9.0),
    ],
)
def test_a_setting_with_effect_gets_a_row_and_a_column(store, compare, shared, name, value):
    store(**shared)
    store(**shared, **{name: value})
    rows = compare()
    assert (len(rows), settings_in(rows)) == (2, [flag_name(name)])


def test_a_setting_that_follows_others_is_named_and_left_to_the_csv(store, compare):
    store(compression=4.0)
    store(compression=64.0, bits=8, lr=0.1)
    assert settings_in(compare()) == ["compression"] and "--csv: bits, lr." in compare.out
    assert column(compare("--csv"), "lr") == ["0.2", "0.1"]
    store(compression=64.0, bits=8, lr=0.3)
    assert settings_in(compare()) == ["compression", "lr"]


def test_settings_follow_only_real_ones_and_in_no_cycle():
    def sources(name):
        return {x for source in columns._FOLLOWS_FROM.get(name, ()) for x in (source, *sources(source))}

    for name in columns._FOLLOWS_FROM:  # a cycle would never return
        assert {name, *sources(name)} <= {*map(flag_name, Settings.model_fields), "parameters"}


def test_epsilon_is_the_largest_rounded_up_and_no_guarantee_has_no_number(store, compare):
    for seed, epsilon in enumerate((1.0, 2.00001, 1.5)):
        store({"epsilon": epsilon}, seed=seed)
    store({"guarantee": "void"}, repeatable_noise=True)
    store(NO_PRIVACY, privacy=False, epsilon=None)
    assert column(compare(), "epsilon") == ["none", "2.001", "void"] and rounded_up(2.00001) == "2.001"
    assert compare.out.count("there is no guarantee") == 2
    rows = compare("--csv")
    assert (column(rows, "guarantee"), column(rows, "epsilon")) == (["none", "holds", "void"], ["", "2.001", ""])
    store({"guarantee": "void", "epsilon": 8}, repeatable_noise=True, epsilon=8.0)
    assert column(compare(), "target-epsilon") == ["-", "3", "3", "8"]


def test_runs_that_ended_early_stand_apart_and_new_keys_are_ignored(store, compare):
    store({"history": [{"round": 1}], "settings": {"lr": 7}})
    for seed, rounds in enumerate((2, 3)):
        store({"rounds": rounds, "updates": rounds, "epsilon": rounds / 2}, seed=seed)
    rows = compare()
    assert [(row["rounds"], row["epsilon"], row["total"]) for row in rows] == [
        ("5", "3", "3.20kB"),
        ("2 to 3 of 5", "1.5", "1.60kB"),
    ]


def test_what_a_row_would_hide_is_said(store, compare):
    store()
    store({"metrics": {"accuracy": 0.1, "loss": None}, "updates": 3, "not_private": ["not-private"]}, seed=1)
    assert column(compare(), "test loss") == ["nan"]
    for words in ("run1 has no finite loss", "lost 2 of its 5 rounds", "does not cover these parts of"):
        assert words in compare.err


def test_a_run_counts_once(tmp_path, store, compare):
    run = store()
    (tmp_path / "link").symlink_to(run)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "settings.toml").write_text("rounds = 5")
    assert column(compare(paths=[run, tmp_path, run / ".." / run.name]), "runs") == ["1"] and not compare.err
    shutil.copytree(run, tmp_path / "twin")
    assert column(compare(), "runs") == ["1"] and "twin is left out: it is a copy" in compare.err
    store()
    assert column(compare(), "runs") == ["2"]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("summary.json", None, "unfinished"),
        ("summary.json", b'{"format": 1, "metr', "cannot read summary.json"),
        ("summary.json", b"\xff\xfe\xfa", "cannot read summary.json"),
        ("summary.json", b"[]", "format None"),
        ("summary.json", {"format": 2}, "format 2"),
        ("summary.json", {"epsilon": None}, "no epsilon"),
        ("summary.json", {"epsilon": math.nan}, "epsilon"),
        ("summary.json", {"epsilon": -1}, "epsilon"),
        ("summary.json", {"metrics": {"loss": "low"}}, "metrics: loss"),
        ("settings.toml", None, "cannot read the settings"),
        ("settings.toml", b"task = ", "cannot read the settings"),
        ("settings.toml", b'task = "digits"', "no valid method"),
    ],
)
def test_a_damaged_run_is_named_and_the_others_are_compared(store, compare, file, content, cause):
    store()
    bad = store(content if isinstance(content, dict) else None, seed=1)
    if content is None:
        (bad / file).unlink()
    elif isinstance(content, bytes):
        (bad / file).write_bytes(content)
    assert column(compare(), "runs") == ["1"]
    assert f"{bad} is left out" in compare.err and cause in compare.err
    compare(paths=[bad], code=2)
    assert "no finished run" in compare.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing"], "cannot read missing"),
        (["--seed", "1"], "takes no '--seed'"),
        (["--metric", "loss"], "only with --plot"),
        (["--plot", "plot"], "ends in .png"),
        (["--plot", "missing/plot.svg"], "cannot write the plot"),
        (["--plot", "plot.png", "--metric", "f1"], "choose from 'accuracy', 'loss'"),
    ],
)
def test_bad_words_are_refused(tmp_path, monkeypatch, store, compare, words, cause):
    monkeypatch.chdir(tmp_path)
    run = store()
    compare(*words, code=2)
    assert cause in compare.err and list(tmp_path.iterdir()) == [run]


def test_only_the_plot_needs_matplotlib(tmp_path, monkeypatch, store, compare):
    store()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert compare()
    compare("--plot", tmp_path / "plot.png", code=2)
    assert "pip install matplotlib" in compare.err


def test_users_text_stays_text(tmp_path, monkeypatch, store, compare):
    monkeypatch.chdir(tmp_path)
    labels = ["=1+1", " +1", "-2", "@SUM(A1)", "\t=1", 'a,"b"\n=1', r"$\oops$"]
    for index, label in enumerate(labels):
        store({"metrics": {"=$x^$": -0.5}}, name=f"={index}", label=label)
    rows = compare("--csv", paths=["."])
    assert set(column(rows, "label")) == {"'=1+1", "' +1", "'-2", "'@SUM(A1)", r"\t=1", r'a,"b"\n=1', r"$\oops$"}
    assert set(column(rows, "'=$x^$_mean")) == {"-0.5"} and all(x.startswith("'=") for x in column(rows, "folders"))
    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": True}):
        assert len(compare("--plot", "plot.svg")) == len(labels)
    assert {r"label $\oops$, epsilon 3", "test =$x^$"} <= set(ElementTree.parse("plot.svg").getroot().itertext())


def test_the_plot_has_a_line_for_each_sweep(tmp_path, store, compare, figures):
    def results(perplexity, upload):
        return {"metrics": {"accuracy": 0.1, "perplexity": perplexity}, "upload_bytes": upload, "download_bytes": 0}

    store(results(20, 1000), compression=4.0)
    store(results(29, 100), compression=40.0, lr=0.1)
    store(results(31, 100), compression=40.0, lr=0.1, seed=1)
    for lr in (0.1, 0.2):
        store(results(10, 4000) | NO_PRIVACY, compression=None, privacy=False, epsilon=None, lr=lr)
    store(results(None, 10), compression=400.0)
    compare("--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG") and "leaves out the row of" in compare.err
    left, right = ({x.get_label(): x for x in axes.containers} for axes in figures[0].axes)
    assert list(left) == ["lr 0.1, no privacy", "lr 0.2, no privacy", "epsilon 3"]
    assert left["epsilon 3"][0].get_xydata().tolist() == [[100, 30], [1000, 20]]
    assert right["epsilon 3"][0].get_xydata().tolist() == [[500, 30], [5000, 20]]
    assert left["epsilon 3"][2][0].get_segments()[0][:, 1] == pytest.approx([30 - 2**0.5, 30 + 2**0.5])


def test_the_releases_runs_are_compared_without_torch():
    code = (
        "import sys, fedsketch.cli\n"
        f"assert fedsketch.cli.main(['compare', {str(RELEASE)!r}, '--csv']) == 0\n"
        "assert not {'torch', 'numpy', 'matplotlib'} & set(sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    rows = {Path(row["folders"]).name: row for row in csv.DictReader(io.StringIO(done.stdout))}
    assert rows.keys() == {path.name for path in (RELEASE / "finished").iterdir()}
    assert float(rows["regression"]["absolute_error_mean"]) == pytest.approx(10.62612)
    assert all(f"{path} is left out: it is unfinished" in done.stderr for path in (RELEASE / "stopped").iterdir())


def test_it_reads_the_files_that_runs_write():
    assert (runs.SETTINGS, runs.SUMMARY, runs.JOURNAL) == (folder.SETTINGS, folder.SUMMARY, checkpoints.JOURNAL)
    assert runs.SUMMARY_FORMAT == summary.FORMAT


def train(out, model=None, size=10, **settings):
    data = [TensorDataset(torch.randn(size, 3), torch.randn(size, 1)) for _ in range(6)]
    return fedsketch.train(model or nn.Linear(3, 1), data, nn.MSELoss(), test_dataset=data[0], out=out, **settings)


def test_runs_from_python_are_told_apart_by_their_sizes(tmp_path, compare, figures):
    plain = {"privacy": False, "rounds": 2, "batch_size": 6}
    losses = [train(tmp_path / name, **plain)["loss"] for name in "ab"]
    train(tmp_path / "c", nn.Linear(3, 1, bias=False), **plain)
    train(tmp_path / "d", size=20, **plain)
    rows = compare("--plot", tmp_path / "plot.pdf")
    assert [(x["examples"], x["parameters"], x["runs"]) for x in rows] == [
        ("60", "3", "1"),
        ("60", "4", "2"),
        ("120", "4", "1"),
    ]
    assert "the same settings and the same seed" in compare.err and figures[0].axes[0].get_ylabel() == "test r2"
    assert float(compare("--csv")[1]["loss_mean"]) == pytest.approx(sum(losses) / 2)


def test_a_default_lr_that_follows_the_seed_splits_nothing(tmp_path, compare):
    cohorts = {"unit": "client", "noise": "worker", "cohorts": "sampled", "clients_per_round": 2}
    cohorts |= {"rounds": 4, "compression": 1}
    for seed in range(3):
        train(tmp_path / f"default{seed}", seed=seed, **cohorts)
        train(tmp_path / f"given{seed}", seed=seed, lr=0.001, **cohorts)
    given, default = compare()
    assert (given["lr"], given["runs"], default["runs"]) == ("0.001", "3", "3") and " to " in default["lr"]


def test_a_run_that_its_results_ended_shows_the_planned_epsilon(tmp_path, capsys):
    summary = fedsketch.train(toy_task(), on_round=lambda record: True, rounds=9, epsilon=2, out=tmp_path, quiet=True)
    assert summary["epsilon"] < 1.5 and main(["compare", str(tmp_path), "--csv"]) == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert float(row["epsilon"]) == pytest.approx(2, abs=0.01)
