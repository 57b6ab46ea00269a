"""Neither whether a node has examples, nor how many, shows in what it or the server sends, stores or prints."""

import json

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import fedsketch
from fedsketch import FedsketchError
from fedsketch.cli import main
from fedsketch.config.nodes import local_settings
from fedsketch.config.preparation import prepare
from fedsketch.federation import wire
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.settings import parse
from fedsketch.tasks import load_task
from tests.gaussians import assert_deviation
from tests.wiring import node_for, setup_for

pytestmark = pytest.mark.filterwarnings("ignore:.*takes part as a client with none")
SCHEMAS = {
    "csv": 'label = "y"\n[columns]\nx = { range = [0, 9] }\ny = { categories = ["no", "yes"] }\n',
    "images": 'classes = ["no", "yes"]\nheight = 4\nwidth = 4\n',
}
# For each task: the node's own settings, a full folder, and empty ones.
SITES = {
    "csv": ("csv", {}, {"a.csv": "x,y\n1,no\n"}, [{"a.csv": "x,y\n"}, {"a.csv": ""}, {}]),
    "csv by column": (
        "csv",
        {"client_column": "who"},
        {"a.csv": "who,x,y\nann,1,no\n"},
        [{"a.csv": "who,x,y\nann,,\n"}, {"a.csv": "who,x,y\n"}, {"a.csv": "\n"}, {}],
    ),
    "images": ("images", {}, {"a/no/1.png": None}, [{"a/no/": None}, {"a/": None}, {"no/": None, "yes/": None}, {}]),
    "text": ("text", {}, {"a.txt": "some words"}, [{"a.txt": ""}, {"a/": None}, {}]),
}


def fill(folder, files):
    folder.mkdir()
    for name, text in files.items():
        path = folder / name
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if name.endswith(".png"):
            Image.new("RGB", (4, 4)).save(path)
        elif text is not None:
            path.write_text(text)
    return folder


def with_schema(folder, task):
    if task not in SCHEMAS:
        return {"task": task}
    (folder / "schema.toml").write_text(SCHEMAS[task])
    return {"task": task, "schema": folder / "schema.toml", "model": "mlp"}


def answers(server, node):
    server.open_round()
    return [wire.decode(x) for x in node.answer([server.start(), *server.calls(range(server.setup.plan.clients))])]


def visible(replies):
    return [(x.kind, {k: v.shape if k == "table" else v.tolist() for k, v in x.tensors.items()}) for x in replies]


@pytest.mark.parametrize("unit", ["example", "client"])
@pytest.mark.parametrize("site", SITES)
def test_an_empty_node_answers_as_a_full_one_whatever_the_server_asks(tmp_path, site, unit):
    task, own, full, empty = SITES[site]
    named = with_schema(tmp_path, task)
    ledger = Ledger.create(tmp_path / "own.ledger", LedgerTerms(100, 1e-5, "example", "nobody"))
    folders = [fill(tmp_path / str(i), files) for i, files in enumerate([full, *empty])]
    run = named | {"unit": unit, "noise": "worker", "noise_multiplier": 50, "rounds": 1, "method": "none"}
    for clients in (1, 2):  # the second does not fit the node
        job = prepare(parse(run | {"clients": clients, "examples": 5, "device": "cpu"}), "local")
        server = job.server
        server.adopt(setup_for(job.settings.model_copy(update={"examples": None}), server.setup.plan))
        nodes = (node_for(0, 1, named | own | {"data_dir": x, "ledger": ledger.path}) for x in folders)
        first, *others = (answers(server, node) for node in nodes)
        assert (first[-1].kind == wire.Kind.UPLOAD) == (clients == 1 or (site, unit) == ("csv by column", "example"))
        assert [visible(x) for x in others] == [visible(first)] * len(empty)
        if clients == 1 and task == "text":  # whose table is large enough to measure
            assert_deviation(others[-1][-1].tensors["table"], 50 * 0.1)


@pytest.mark.parametrize("unit", ["example", "client"])
def test_clients_whose_data_sets_are_all_empty_train_on_their_noise(tmp_path, unit):
    model, empty = nn.Linear(3, 2), [[], TensorDataset(torch.zeros(0, 3), torch.zeros(0))]
    settings = {"unit": unit, "rounds": 2, "noise": "worker", "method": "none", "out": tmp_path, "device": "cpu"}
    if unit == "example":
        with pytest.raises(FedsketchError, match="give --examples"):
            fedsketch.train(model, empty, nn.CrossEntropyLoss(), **settings)
        settings["examples"] = 10
    assert fedsketch.train(model, empty, nn.CrossEntropyLoss(), **settings)["updates"] == 2


def test_a_row_with_only_a_name_keeps_its_client_in_its_place(tmp_path):
    data = fill(tmp_path / "data", {"all.csv": "who,x,y\nann,,\nbob,1,no\nbob,,\n"})
    task = load_task(parse(with_schema(tmp_path, "csv") | {"data_dir": data, "client_column": "who"}))
    assert [(task.client_name(c), len(task.client_data(c)[0])) for c in range(task.clients)] == [("ann", 0), ("bob", 1)]


@pytest.mark.parametrize("declares", [False, True])
def test_where_the_unit_is_the_client_nothing_shows_the_number_of_examples(tmp_path, capsys, declares):
    data, outputs = fill(tmp_path / "data", {"b.csv": "x,y\n"}), []
    (tmp_path / "public.csv").write_text("x,y\n" + "".join(f"{i % 9},{'no' if i % 2 else 'yes'}\n" for i in range(40)))
    flags = [f"--{name}={value}" for name, value in with_schema(tmp_path, "csv").items()]
    flags += [f"--data-dir={data}", f"--test-data={tmp_path / 'public.csv'}", "--unit=client", "--rounds=2"]
    flags += ["--noise-multiplier=5", "--compression=1.5", "--device=cpu"]
    for rows in (3, 30):
        (data / "a.csv").write_text("x,y\n" + "1,no\n" * rows)
        capsys.readouterr()
        assert main(["plan", "--json", *flags]) == 0
        planned, out, declared = capsys.readouterr().out, tmp_path / str(rows), [f"--examples={rows}"] * declares
        assert main(["run", *flags, *declared, f"--out={out}", "--stop-after=1"]) == 0
        assert main(["run", *flags, *declared, f"--out={out}", "--resume"]) == 0
        header = json.loads((out / "journal").read_text().partition("\n")[0])
        statement = json.loads((out / "summary.json").read_text())["privacy_statement"]
        outputs.append((planned, header["settings"], header["plan"], (out / "settings.toml").read_text(), statement))
    assert outputs[0] == outputs[1]
    assert "One example is a row of a CSV file." in statement and "The number of clients, the test set" in statement


def test_a_server_cannot_have_a_node_compare_its_count_with_a_guess(tmp_path):
    (tmp_path / "input.txt").write_text("ROMEO:\nsome words\n")
    own = parse({"task": "shakespeare", "data_dir": tmp_path})
    guesses = [parse({"task": "shakespeare", "examples": count}) for count in (1, 2)]
    assert [load_task(local_settings(asked, own), node=(0, 1)).clients for asked in guesses] == [1, 1]
    with pytest.raises(FedsketchError, match="has 1 here"):
        load_task(local_settings(guesses[1], own, trusting=True), node=(0, 1))
