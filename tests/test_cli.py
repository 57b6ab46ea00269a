import importlib
import inspect
import json
import pkgutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch import nn

from fedsketch import cli, methods
from fedsketch.cli import main
from fedsketch.federation import wire
from fedsketch.methods.error_feedback import ErrorFeedback
from fedsketch.settings import Settings, choices, flag_name, parse, read_file
from fedsketch.tasks import load_task, models
from tests.clinics import write_table
from tests.wiring import METHODS, federation, transcript


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary(out):
    return json.loads((Path(out) / "summary.json").read_text())


def test_a_default_run_meets_its_figures_and_stores_everything(device, capsys):
    assert main(["run", "--repeatable-noise", "--device", device.type]) == 0
    (out,) = Path("runs").iterdir()
    result = summary(out)
    assert result["accuracy"] >= 0.92
    assert 2.99 < result["epsilon"] <= 3
    assert (result["epsilon_against_server"], result["guarantee"], result["kernels"]) == (
        None,
        "void",
        device.type,
    )
    assert 8 * max(result["upload_bytes"], result["download_bytes"]) <= 4 * result["parameters"]
    assert "guarantee is void" in capsys.readouterr().out

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 10))
    model.load_state_dict(load_file(out / "model.safetensors"))
    x, y = load_task(parse({})).test_data
    assert (model(x).argmax(1) == y).double().mean() == pytest.approx(result["accuracy"])

    events = EventAccumulator(str(out)).Reload()
    last = {tag: events.Scalars(tag)[-1] for tag in events.Tags()["scalars"]}
    assert {event.step for event in last.values()} == {result["rounds"]}
    for tag, key in {"test/accuracy": "accuracy", "test/loss": "loss", "privacy/void_epsilon": "epsilon",
                     "bytes/upload": "upload_bytes", "bytes/download": "download_bytes"}.items():  # fmt: skip
        assert last[tag].value == pytest.approx(result[key])
    assert {"seconds/clients", "seconds/server", "seconds/evaluation"} <= last.keys()
    (start,) = [text for tag, text in events.PluginTagToContent("hparams").items() if "session_start" in tag]
    assert HParamsPluginData.FromString(start).session_start_info.hparams["epsilon"].number_value == 3
    assert b"test/accuracy" in events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]


def test_stored_settings_repeat_the_run_only_with_repeatable_noise():
    assert (
        main(
            [
                "run",
                "--rounds",
                "3",
                "--noise",
                "worker",
                "--repeatable-noise",
                "--device",
                "cpu",
                "--out",
                "a",
            ]
        )
        == 0
    )
    assert main(["run", "--config", "a/settings.toml", "--out", "b"]) == 0
    for out in "cd":
        assert main(["run", "--config", "a/settings.toml", "--no-repeatable-noise", "--out", out]) == 0
    a, b, c, d = (load_file(f"{out}/model.safetensors")["1.weight"] for out in "abcd")
    assert torch.equal(a, b)
    assert not torch.equal(c, d)
    assert summary("c")["guarantee"] == "holds"
    assert summary("c")["epsilon_against_server"] == summary("c")["epsilon"]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_stores_settings_that_repeat_it_and_counts_every_exchange(method):
    flags = ["--rounds=2", "--no-privacy", "--repeatable-noise", "--device=cpu", f"--method={method}"]
    assert main(["run", *flags, "--out=a"]) == main(["run", "--config=a/settings.toml", "--out=b"]) == 0
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
    sizes = {True: 0, False: 0}
    for message in transcript(*federation(method=method, rounds=2, privacy=False, repeatable_noise=True)):
        sizes[wire.decode(message).kind in (wire.Kind.UPLOAD, wire.Kind.ANSWER)] += len(message)
    up, down = summary("a")["upload_bytes"], summary("a")["download_bytes"]
    assert (up, down) == (sizes[True] / 16, sizes[False] / 2)
    least = {"none": (1, 1), "fedavg": (1, 1), "true-topk": (1, 10), "local-topk": (10, 1), "signum": (32, 32)}
    for size, ratio in zip((up, down), least.get(method, (10, 10)), strict=True):
        assert size <= 4 * 19210 / ratio + 450


def test_the_compressibility_dashboard_is_opt_in_marked_and_changes_nothing(capsys):
    flags = ["run", "--rounds=2", "--batch-size=1437", "--noise-multiplier=5", "--repeatable-noise", "--device=cpu"]
    assert main([*flags, "--out=a"]) == 0
    assert "NOT PRIVATE" not in capsys.readouterr().out
    assert main([*flags, "--out=b", "--compressibility"]) == 0
    assert "NOT PRIVATE" in capsys.readouterr().out
    assert (summary("a")["not_private"], summary("b")["not_private"]) == ([], ["not-private"])
    assert {path.name for path in Path().glob("*/*") if path.is_dir()} == {"not-private"}
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
    assert EventAccumulator("a").Reload().Tags() == EventAccumulator("b").Reload().Tags()

    task = load_task(parse({"clients": 1}))
    model = task.build_model()
    model.load_state_dict(load_file("b/model.safetensors"))
    task.loss(model, task.client_data(0)).sum().backward()
    energy = torch.cat([p.grad.flatten() for p in model.parameters()]).square().numpy()
    held = np.sort(energy)[::-1].cumsum() / energy.sum()
    events = EventAccumulator("b/not-private").Reload()
    last = {tag.removeprefix("not_private_"): events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert last["energy_in_top/1_percent"] == pytest.approx(held[192], rel=1e-3)
    half = held[round(last["share_that_holds/50_percent"] * 19210) - 1]
    assert half == pytest.approx(0.5, abs=0.005)


def test_every_flag_reaches_its_setting():
    parser = cli.Parser()
    cli.add_settings(parser)
    assert vars(parser.parse_args([])).keys() == {*Settings.model_fields, "config"}


def test_a_run_resumes_from_anywhere_with_its_own_schema(tmp_path, monkeypatch):
    for name, seed in (("data/a.csv", 0), ("public.csv", 1), ("other.csv", 2)):
        write_table(tmp_path / name, seed)
    flags = ["run", "--task=csv", "--data-dir=data", "--schema=public.csv", "--label=ill", "--rounds=4"]
    assert main([*flags, "--repeatable-noise", "--out=a"]) == 0
    assert main([*flags, "--repeatable-noise", "--out=b", "--stop-after=2"]) == 0
    assert main([*flags, "--out=data"]) == 2
    Path("other.csv").replace("public.csv")
    monkeypatch.chdir("a")
    assert main(["run", "--resume", "--out=../b"]) == 0
    for name in ("schema.toml", "model.safetensors"):
        assert Path(name).read_bytes() == Path("../b", name).read_bytes()


def test_patterns_keep_their_case_and_may_be_a_list():
    assert parse({"unsketched": ["*.Bias", " head.*"]}) == parse({"unsketched": "*.Bias, head.*"})
    assert parse({"unsketched": "*.Bias"}).unsketched == "*.Bias"


def test_the_flag_offers_every_method():
    modules = [importlib.import_module(x.name) for x in pkgutil.iter_modules(methods.__path__, "fedsketch.methods.")]
    classes = {kind for module in modules for _, kind in inspect.getmembers(module, inspect.isclass)}
    written = {kind for kind in classes if issubclass(kind, methods.Method) and not inspect.isabstract(kind)}
    assert {METHODS[name] for name in choices("method")} == written - {methods.Method, ErrorFeedback}


def test_a_flag_replaces_the_files_choice_of_noise():
    Path("s.toml").write_text("epsilon = 1\nrounds = 2")
    assert main(["run", "--config", "s.toml", "--noise-multiplier", "2", "--out", "a"]) == 0
    assert main(["run", "--config", "s.toml", "--no-privacy", "--out", "b"]) == 0
    assert summary("a")["noise_multiplier"] == 2
    assert (summary("b")["epsilon"], summary("b")["guarantee"]) == (None, "none")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--epsilom 3", "did you mean 'epsilon'"),
        ("--method fetch", "'fresh', 'fetchsgd', 'none'"),
        ("--method pkk --noise server", "use --noise worker"),
        ("--method pkk --candidates 0", "at least 1"),
        ("--method signum --compression 8", "no effect on method signum"),
        ("--method signum --error-feedback", "no effect on method signum"),
        ("--local-steps 2", "it is for fedavg"),
        ("--no-error-feedback", "only with top-k"),
        ("--top-k 99999", "more than the 19210"),
        ("--method sketched-sgd --top-k 5000", "too few for 10000 candidates"),
        ("--method tophcs --top-h 5000", "too few for 5000 exact pairs"),
        ("--method random-k --compression 1e6", "too high"),
        ("--method pkk --unsketched 3.weight", "unsketched parameters take 2560"),
        ("--unsketched *.Bias", "matches no trainable parameter, such as 1.weight"),
        ("--unsketched a,,b", "separated by commas"),
        ("--unsketched-below 99999", "nothing to compress"),
        ("--bits 3", "32, 16, 8 or 4"),
        ("--compression auto --no-privacy", "needs privacy"),
        ("--compression automatic", "compression = 'automatic'"),
        ("--sketch-error 0.1", "only with compression auto"),
        ("--clients-per-round 4", "only with unit client"),
        ("--unit client --batch-size 4", "only with unit example"),
        ("--unit client --redraw-partition", "only with unit example"),
        ("--unit client --clients-per-round 9", "more than the 8 clients"),
        ("--colluders 2", "only with noise shared"),
        ("--noise shared --clients 1", "at least 2 clients"),
        ("--noise shared --colluders 6", "use --quorum 0.875"),
        ("--quorum 6", "quorum = '6'"),
        ("--clip-quantile 0.5 --no-privacy", "only with privacy or a clip-norm"),
        ("--ledger absent.ledger", "no ledger at absent.ledger"),
        ("--device gpu", "auto, cpu, cuda or cuda:N"),
        ("--privacy false", "--name or --no-name"),
        ("--resume", "needs --out"),
        ("--resume --out absent", "holds no run"),
        ("--engine flower --compressibility", "needs the local engine"),
        ("--rounds many", "rounds = 'many'"),
        ("--rounds", "expected one argument"),
        ("--epsilon 0", "epsilon = '0'"),
        ("--epsilon -1", "epsilon = '-1'"),
        ("--epsilon nan", "finite"),
        ("--epsilon 1e-6", "out of reach"),
        ("--epsilon 1e9", "too large"),
        ("--epsilon 3 --noise-multiplier 1", "not both"),
        ("--epsilon 3 --no-privacy", "privacy is off"),
        ("--noise-multiplier 0", "--no-privacy"),
        ("--noise-multiplier 0.295 --batch-size 1437", "above 500"),
        ("--noise-multiplier 0.1 --batch-size 1437 --rounds 1000000", "above 500"),
        ("--delta 1e-10 --rounds 300000", "cannot be accounted"),
        ("--delta 0", "delta"),
        ("--task fashion-mnist --data-dir nowhere", "nowhere does not exist"),
        ("--data-dir nowhere", "nowhere"),
        ("--model cnn", "no model cnn"),
        ("--batch-size 5000", "1437 training examples"),
        ("--clients 5000", "1437 training examples"),
        ("--compression 1e6", "too high"),
        ("--method none --compression 8", "compression has no effect on method none"),
        ("--partition classes --clients 2", "from 5 to 10"),
        ("--device cuda:99", "not available"),
        ("--config absent.toml", "absent.toml"),
        ("--engine flower --epsilon 1e-6", "out of reach"),
    ],
)
def test_a_bad_setting_gets_one_line_and_leaves_nothing(flags, words, capsys):
    assert main(["run", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not list(Path().iterdir())


def test_batch_norm_gets_one_line(monkeypatch, capsys):
    monkeypatch.setitem(models.BUILDERS["digits"], "mlp", lambda: nn.Sequential(nn.Linear(64, 10), nn.BatchNorm1d(10)))
    assert main(["run"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'1' (BatchNorm1d) mixes" in line
    assert not list(Path().iterdir())


def test_a_run_is_never_overwritten(capsys):
    assert main(["run", "--rounds", "1", "--out", "a"]) == 0
    before = {path: path.read_bytes() for path in Path("a").iterdir()}
    for out, words in {
        "a": "already holds a run",
        "a/summary.json": "is a file",
        "a/summary.json/b": "cannot write",
    }.items():
        assert main(["run", "--rounds", "2", "--out", out]) == 2
        assert words in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("a").iterdir()} == before


def test_a_file_as_people_save_it_reads_like_a_clean_one():
    Path("s.toml").write_bytes(
        '\ufeff# réglages\r\nMethod = "FetchSGD"\r\nbatch_size = "64"\r\nno-privacy = true\r\n'.encode()
    )
    assert parse(read_file(Path("s.toml"))) == parse({"method": "fetchsgd", "batch-size": 64, "privacy": False})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"round = 3", "did you mean 'rounds'"),
        (b"epsilon = 0,5", "line 1"),
        (b"epsilon = true", "true or false"),
        (b"batch-size = 1\nbatch_size = 2", "given twice"),
        (b"", "holds no settings"),
        (b"format = 2", "format 2"),
        ("rounds = 3".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_explained(text, words, capsys):
    Path("s.toml").write_bytes(text)
    assert main(["run", "--config", "s.toml"]) == 2
    assert words in capsys.readouterr().err


def test_flower_and_the_manual_list_every_setting():
    root, names = Path(__file__).parents[1], set(map(flag_name, Settings.model_fields))
    declared = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert declared.keys() == names - {"engine", "ledger"}
    manual = (root / "docs" / "settings.md").read_text()
    assert not [name for name in names if f"`{name}`" not in manual]


@pytest.mark.parametrize("flag", ["--out", "--ledger", "--data-dir"])
@pytest.mark.parametrize(
    ("path", "words"), [("~nobody-here/x", "home folder"), ("a" * 300, "255 bytes"), ("\udcff", "UTF-8")]
)
def test_a_path_that_cannot_be_used_is_refused_by_name(flag, path, words, capsys):
    assert main(["run", flag, path]) == 2
    assert words in capsys.readouterr().err
