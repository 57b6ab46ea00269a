"""The two halves of a Flower app: the manual's app on Flower itself, and faults on a Grid that can be told to fail."""

import copy
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import Result, Strategy
from flwr.supercore.task_identity import TaskIdentity
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fedsketch
from fedsketch import FedsketchError
from fedsketch.engines.flower import SketchStrategy, launcher, respond, respond_with, serve
from fedsketch.settings import parse
from fedsketch.tasks import load_task
from tests.clinics import ROWS, new_ledger, steps_paid, write_table

ROOT = Path(__file__).parents[2]
LOSS = nn.CrossEntropyLoss()


def context_of(node_config=None, run_config=None):
    return Context(1, 1, node_config or {}, RecordDict(), run_config or {})


class Grid:
    """Answers in this process. `fate(node, nth)` may give the reply to a node's nth letter, or "" to not store it."""

    def __init__(self, app, configs, fate=lambda node, nth: None):
        self.app, self.fate, self.letters, self.replies = app, fate, [0] * len(configs), []
        places = ({"partition-id": index, "num-partitions": len(configs)} for index in range(len(configs)))
        self.contexts = [context_of(place | config) for place, config in zip(places, configs, strict=True)]

    def get_node_ids(self):
        return range(len(self.contexts))

    def push_messages(self, messages):
        for message in messages:
            node, id = message.metadata.dst_node_id, str(sum(self.letters))
            message.metadata.__dict__["_message_id"] = id
            self.letters[node] += 1
            fate = self.fate(node, self.letters[node])
            if fate is None:
                self.replies.append(self.app(message, self.contexts[node]))
            elif not isinstance(fate, str):
                self.replies += [Message(fate, reply_to=message)] * 2
            yield "" if isinstance(fate, str) else id

    def pull_messages(self, ids):
        replies, self.replies = self.replies, []
        return replies


@pytest.fixture(autouse=True)
def _in_a_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("run_id", "node_id", "task_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)


def network():
    model = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 2))
    model[0].requires_grad_(False)
    return model


def dataset(seed):
    x = torch.randn(50, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long())


def own_objects(message, context):
    return respond_with(message, context, network(), dataset(context.node_config["partition-id"]), LOSS)


def strategy(**settings):
    return SketchStrategy(network(), **{"clients": 3, "examples": 150, "compression": 1, "device": "cpu"} | settings)


def first_arrays():
    return ArrayRecord(network().state_dict())


@pytest.mark.parametrize("settings", [{"noise": "shared", "lr": 2}, {"unit": "client", "clients_per_round": 2}])
def test_the_strategy_stops_and_resumes_to_the_local_weights_from_the_initial_arrays(settings):
    model, settings = network(), settings | {"repeatable_noise": True}
    arrays, grid, seen = ArrayRecord(copy.deepcopy(model.state_dict())), Grid(own_objects, [{}] * 3), {}

    def evaluate(round, arrays):
        seen[round] = arrays.to_torch_state_dict()
        return MetricRecord({"round": round})

    stopped = strategy(**settings, out="out", stop_after=2).start(grid, arrays, 4, evaluate_fn=evaluate)
    again = strategy(**settings, out="out", resume=True)
    result = again.start(grid, arrays, 4, evaluate_fn=evaluate)
    assert isinstance(again, Strategy) and isinstance(result, Result)
    assert [list(x.evaluate_metrics_serverapp) for x in (stopped, result)] == [[0, 1, 2], [3, 4]]
    torch.testing.assert_close(seen[0], model.state_dict())
    torch.testing.assert_close(seen[2], stopped.arrays.to_torch_state_dict())
    fedsketch.train(model, [dataset(i) for i in range(3)], LOSS, rounds=4, compression=1, device="cpu", **settings)
    for weights in (seen[4], *(x.arrays.to_torch_state_dict() for x in (result, again.start(grid, arrays, 4)))):
        torch.testing.assert_close(weights, model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"unit": "client"}, {"unit": "client", "examples": None}], ids=str)
def test_a_node_with_an_empty_data_set_takes_part(settings):
    def app(message, context):
        return respond_with(message, context, network(), dataset(0) if context.node_config["full"] else [], LOSS)

    grid = Grid(app, [{"full": index == 0} for index in range(3)])
    strategy(noise="worker", quorum=1, out="out", **settings).start(grid, first_arrays(), 2)
    assert json.loads(Path("out/summary.json").read_text())["updates"] == 2
    assert ("examples" in Path("out/settings.toml").read_text()) == (not settings)


@pytest.mark.parametrize("fate", ["", Error(5, "offline"), RecordDict({"fedsketch": ConfigRecord({"messages": [1]})})])
def test_a_node_that_loses_a_letter_and_its_state_misses_one_round_and_returns(tmp_path, fate):
    ledgers = [new_ledger(tmp_path / f"{index}.ledger") for index in range(3)]

    def restart(node, nth):
        if (node, nth) != (2, 3):
            return None
        grid.contexts[node].state = RecordDict()
        return fate

    grid = Grid(own_objects, [{"ledger": str(ledger.path)} for ledger in ledgers], restart)
    strategy(noise="worker", out="out").start(grid, first_arrays(), 4, timeout=20)
    assert list(map(steps_paid, ledgers)) == [4, 4, 3]
    assert json.loads(Path("out/summary.json").read_text())["updates"] == 4


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: strategy(ledger="mine"), "the server has no say"),
        (lambda: serve(None, context_of(run_config={"ledger": "mine"})), "the server has no say"),
        (lambda: strategy(task="csv"), "takes no task"),
        (lambda: strategy(examples=None), "needs examples"),
        (lambda: strategy(method="aimed"), "knows nothing of those"),
        (lambda: strategy(rounds=5), "give num_rounds"),
        (lambda: strategy().start(None, first_arrays(), train_config=ConfigRecord({"lr": 1})), "no train_config"),
        (lambda: strategy().start(None, ArrayRecord(nn.Linear(2, 2).state_dict())), "the model's state dict"),
        (lambda: strategy().configure_train(1, first_arrays(), ConfigRecord(), None), "call start"),
        (lambda: strategy(clients=4).start(Grid(own_objects, [{}] * 2), first_arrays()), "each node is one client"),
        (lambda: strategy().start(Grid(own_objects, [{"data_dir": "x"}] * 3), first_arrays()), "needs a ledger"),
        (lambda: respond(Message(RecordDict(), 1, "train"), context_of()), "not fedsketch's"),
        (lambda: respond_with(None, context_of({"partition-id": 0}), network(), [], LOSS), "num-partitions"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(attempt, words):
    with pytest.raises(FedsketchError, match=words):
        attempt()
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("own", "asked", "words"),
    [
        ({"ledger": None}, {}, "needs a ledger"),
        ({"task": None}, {}, "must name its task"),
        ({"task": "text"}, {}, "asks for task csv"),
        ({"data-dir": None}, {"data-dir": "data"}, "reads only the one in its own settings"),
        ({"schema": "data/patients.csv"}, {}, "must lie apart from the private data"),
        ({"clients": 2}, {}, "asks for clients 1"),
        ({"schema": None}, {}, "must name the schema"),
        ({}, {"schema": "other.csv"}, "schema or label differs"),
        ({}, {"noise": "server"}, "does not trust the server"),
    ],
)
def test_a_node_keeps_to_its_own_files_and_ledger(tmp_path, caplog, own, asked, words):
    write_table(tmp_path / "data" / "patients.csv", 0)
    write_table(tmp_path / "other.csv", 5)
    ledger = new_ledger(tmp_path / "own.ledger")
    own = {"task": "csv", "data-dir": "data", "ledger": "own.ledger", "schema": "public.csv", "label": "ill"} | own
    run_config = {"task": "csv", "label": "ill", "test-data": str(write_table(tmp_path / "public.csv", 9))}
    run_config |= {"clients": 1, "examples": ROWS, "noise": "worker", "rounds": 2} | asked
    grid = Grid(respond, [{key: value for key, value in own.items() if value}])
    with pytest.raises(FedsketchError, match="a node says"):
        serve(grid, context_of(run_config=run_config))
    assert words in caplog.text and steps_paid(ledger) == 0


def test_a_folder_of_all_the_clients_is_taken_as_that_only_by_the_operators_word(tmp_path):
    for seed, name in enumerate(("north", "south")):
        write_table(tmp_path / "data" / f"{name}.csv", seed)
    settings = parse({"task": "csv", "label": "ill", "clients": 2, "data-dir": tmp_path / "data"})
    files = load_task(settings.model_copy(update={"test_data": write_table(tmp_path / "public.csv", 9)})).files
    assert load_task(settings, files, (1, 2)).client_name(1) == "south"
    with pytest.raises(FedsketchError, match="must hold this node's 1"):
        load_task(settings, files, (1, 2), may_hold_all=False)


@pytest.mark.parametrize("asked", [{"task": "mine:make"}, {"partition": "mine:share"}, {"model": "./folder"}])
def test_the_server_chooses_no_code_or_folder_that_the_node_does_not_name(asked):
    from fedsketch.config.nodes import local_settings

    with pytest.raises(FedsketchError, match="own settings do not name"):
        local_settings(parse(asked), parse({}))
    assert local_settings(parse(asked), parse(asked)) == local_settings(parse(asked), parse({}), True) == parse(asked)


@pytest.mark.engine
@pytest.mark.skipif(not shutil.which("flwr"), reason="needs Flower")
def test_the_manuals_app_learns_on_flower_and_a_run_that_fails_is_reported(tmp_path):
    (tmp_path / "app").mkdir()
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "flower.md").read_text(), re.DOTALL)
    failing = (
        "failing = ServerApp()\n"
        "@failing.main()\n"
        "def _(grid, context):\n"
        "    main(grid, context)\n"
        "    raise RuntimeError('after the end')\n"
    )
    (tmp_path / "app" / "mine.py").write_text("\n".join([*blocks, failing]))
    flower = {"publisher": "me", "components": {"serverapp": "mine:failing", "clientapp": "mine:client"}}
    project = {"name": "mine", "version": "1.0", "description": "mine", "license": "MIT"}
    (tmp_path / "app" / "pyproject.toml").write_text(
        tomli_w.dumps({"project": project, "tool": {"flwr": {"app": flower}}})
    )
    with launcher.superlink() as env:
        with pytest.raises(FedsketchError, match="after the end"):
            launcher.simulate(
                tmp_path / "app", "num-supernodes=2 init-args-num-cpus=1 client-resources-num-cpus=1", env
            )
        (out,) = Path(env["HOME"]).glob("runs/*")
        summary, weights = json.loads((out / "summary.json").read_text()), torch.load(out.parents[1] / "model.pt")
        torch.testing.assert_close(weights, load_file(out / "model.safetensors"))
    assert summary["guarantee"] == "holds" and summary["epsilon_against_server"] <= 3
    direction = weights["weight"][1] - weights["weight"][0]
    assert direction[0] > 0.7 * direction.norm()


def test_a_client_process_loads_nothing_that_only_the_server_or_another_task_needs():
    code = (
        "import sys, fedsketch.engines.flower.apps, fedsketch.tasks.tables\n"
        "assert not {'tensorboard', 'sklearn', 'ray', 'opacus', 'mpi4py', 'torch._dynamo'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
