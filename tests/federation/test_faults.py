"""Nodes that are late, lost or wrong, and runs that are stopped, killed or out of disk."""

import contextlib
import dataclasses
import errno
import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch

from fedsketch import FedsketchError
from fedsketch.config.preparation import prepare
from fedsketch.engines import local
from fedsketch.engines.driver import drive
from fedsketch.federation import checkpoints, wire
from fedsketch.federation.hub import Done, Hub, Link
from fedsketch.federation.server import Server
from fedsketch.federation.wire import Kind
from fedsketch.privacy import accounting
from fedsketch.settings import parse
from tests.wiring import federation_on, node_for, toy_task

RUN = {"rounds": 12, "batch-size": 15, "compression": 2, "noise-multiplier": 2, "device": "cpu"}
REPEATABLE = RUN | {"repeatable-noise": True}


class Network(Link):
    """Three nodes. Letters to those in `stalled` wait, and those in `offline` are not listed."""

    def __init__(self):
        self.members = {id: node_for(id, 3, {}, toy_task()) for id in range(3)}
        self.stalled, self.offline, self.waiting, self.kinds = set(), set(), {}, {}

    def nodes(self):
        return self.members.keys() - self.offline

    def send(self, node, letter):
        assert node not in self.waiting
        self.waiting[node] = letter
        self.kinds.setdefault(node, []).append([wire.kind_of(data) for data in letter])

    def poll(self):
        for node in self.waiting.keys() - self.stalled:
            yield from ((node, reply) for reply in self.members[node].answer(self.waiting.pop(node)))
            yield node, Done()

    def replica(self, node):
        return self.members[node].clients.replica


class FakeClock:
    """Stands in for the `time` module. It moves only when someone sleeps, however busy the machine is."""

    now = 0.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def running(monkeypatch):
    monkeypatch.setattr("fedsketch.federation.hub.time", FakeClock())
    server, _ = federation_on(toy_task(), **RUN | {"compression": 4})
    network = Network()
    hub = Hub(server, network, timeout=1)

    def rounds(count):
        outcomes = [hub.wait_for_quorum() or hub.play_round() for _ in range(count)]
        return [outcome.abandoned for outcome in outcomes]

    assert rounds(1) == [None]
    yield server, network, rounds
    network.stalled = network.offline = set()
    hub.wait_for_quorum()
    hub.share_model()
    for node in network.members:
        if node in hub._ready().values():
            assert torch.equal(network.replica(node).weights, server.replica.weights)


@pytest.mark.parametrize(("missed", "letter"), [(2, [Kind.UPDATE] * 2), (9, [Kind.START])])
def test_a_late_node_is_left_out_and_catches_up_by_the_shorter_way(running, missed, letter):
    server, network, rounds = running
    network.stalled = {1}
    assert rounds(missed) == [None] * missed
    network.stalled = set()
    rounds(1)
    assert network.kinds[1][-1] == [*letter, Kind.ASK]
    assert server.dropped == {"stale": 1}


def test_a_node_that_returns_with_nothing_is_given_the_model(running):
    server, network, rounds = running
    network.offline = {2}
    rounds(1)
    network.offline, network.members[2] = set(), node_for(2, 3, {}, toy_task())
    assert rounds(1) == [None]
    assert network.kinds[2][-1] == [Kind.START, Kind.ASK]
    assert server.dropped == {"repaired": 1}


def test_a_replacement_takes_over_only_when_the_first_node_is_gone(running):
    server, network, rounds = running
    network.members[7] = node_for(0, 3, {}, toy_task())
    rounds(2)
    assert network.kinds[7] == [[Kind.START]]
    network.offline = {0, 1}
    assert rounds(1) == [None] and not server.dropped


@pytest.mark.parametrize(("drift", "repairs"), [(1e-7, 0), (1e-2, 1), (float("nan"), 1)])
def test_a_replica_that_drifts_is_repaired_before_it_sends(running, drift, repairs):
    server, network, rounds = running
    network.replica(0).weights[5] += drift
    rounds(2)
    assert server.dropped.total() == server.dropped["repaired"] == repairs
    network.replica(0).weights.copy_(network.replica(1).weights)


def test_below_the_quorum_one_round_is_spent_and_no_more(running):
    server, network, rounds = running
    network.stalled, before = {0, 1}, server.replica.weights.clone()
    assert rounds(1) == ["1 of 3 clients answered, and the quorum is 2"]
    with pytest.raises(FedsketchError, match="1 of 3 clients are there, and the quorum is 2"):
        rounds(1)
    assert server.replica.round == 2 and torch.equal(server.replica.weights, before)


def test_nodes_that_refuse_end_the_wait_at_once_with_their_reason(tmp_path):
    def refuse(*_):
        raise FedsketchError("not \x1b[2Jtoday")

    network = Network()
    for id in (0, 1):
        network.members[id] = node_for(id, 3, {}, refuse)
    with pytest.raises(FedsketchError, match=r"a node says: not  \[2Jtoday"):
        drive(prepare(parse({**RUN, "out": tmp_path / "out"}), "local", toy_task()), network)
    assert not list(tmp_path.iterdir())


def run(out, **values):
    local.run(parse({**values, "out": out}), toy_task())
    return json.loads((out / "summary.json").read_text()) if (out / "summary.json").exists() else None


def weights(out):
    return (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "values",
    [
        {"compression": "auto", "least_bytes": 0, "clip-quantile": 0.5},
        {"method": "fetchsgd"},
        {"method": "pkk", "bits": 8},
        {"noise": "shared"},
        {"unit": "client", "batch-size": None, "clients-per-round": 2},
        {"unit": "client", "batch-size": None, "clients-per-round": 1, "cohorts": "cyclic"},
    ],
    ids=str,
)
def test_a_clean_stop_and_a_resume_give_the_uninterrupted_weights(tmp_path, values):
    whole = run(tmp_path / "a", **REPEATABLE | values)
    assert run(tmp_path / "b", **REPEATABLE | values, stop_after=3) is None
    assert run(tmp_path / "b", resume=True, stop_after=7) is None
    resumed = run(tmp_path / "b", **REPEATABLE | values, resume=True)
    assert weights(tmp_path / "a") == weights(tmp_path / "b")
    assert whole | {"seconds": 0} == resumed | {"seconds": 0}
    assert run(tmp_path / "b", resume=True) == resumed


def during_round(monkeypatch, round, action):
    opening = Server.open_round
    monkeypatch.setattr(Server, "open_round", lambda s: (s.replica.round == round and action(), opening(s))[1])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_finishes_the_round_and_loses_nothing(tmp_path, monkeypatch, capsys, number):
    run(tmp_path / "a", **REPEATABLE)
    during_round(monkeypatch, 4, lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "b", **REPEATABLE)
    assert "Stopped after round 5" in capsys.readouterr().err
    assert run(tmp_path / "b", resume=True)["updates"] == 12
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    sync = os.fsync

    def full(file):
        if os.fstat(file).st_size > 1500 and not os.path.isdir(file):  # noqa: PTH112
            os.ftruncate(file, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(file)

    with monkeypatch.context() as patch, pytest.raises(FedsketchError, match=r"No space left.*checkpoint is whole"):
        during_round(patch, 4, lambda: patch.setattr(os, "fsync", full))
        run(tmp_path, **RUN, checkpoint_every=3)
    assert not list(tmp_path.glob("*.partial"))
    assert run(tmp_path, resume=True)["updates"] == 12 - 3  # rounds 4 to 6 are spent, and lost


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize("lr", [50, 1e38])
def test_a_diverged_run_goes_on_with_a_lower_rate(tmp_path, lr, every):
    task = dataclasses.replace(toy_task(), loss=lambda model, batch: model(batch[0]).square().sum(1))
    with pytest.raises(FedsketchError, match=r"lower the learning rate.*--resume --lr"):
        local.run(
            parse({"privacy": False, "method": "none", "lr": lr, "checkpoint-every": every, "out": tmp_path}), task
        )
    local.run(parse({"resume": True, "lr": 1e-3, "out": tmp_path}), task)
    assert json.loads((tmp_path / "summary.json").read_text())["loss"] < 2


def test_a_resume_that_could_misstate_epsilon_is_refused(tmp_path):
    run(tmp_path, **RUN, stop_after=5)
    with pytest.raises(FedsketchError, match="has rounds 12, and cannot go on with 20"):
        run(tmp_path, resume=True, rounds=20)
    with checkpoints.locked(tmp_path), pytest.raises(FedsketchError, match="another process"):
        run(tmp_path, resume=True)
    journal = (tmp_path / "journal").read_bytes()
    for spoiled, words in {
        journal[:-1]: "spent is unknown",
        journal[:50]: "in format None",
        journal.replace(b'"format": 1', b'"format": 3'): "in format 3",
    }.items():
        (tmp_path / "journal").write_bytes(spoiled)
        with pytest.raises(FedsketchError, match=words):
            run(tmp_path, resume=True)
    (tmp_path / "journal").unlink()
    with pytest.raises(FedsketchError, match="already holds a run"):
        run(tmp_path, **RUN, resume=True)


def _killed_again_and_again(folder):
    """Runs in a process of its own, so that it can fork cheaply. Every draw of noise is logged before it is used."""
    from fedsketch.kernels import noise

    values = {"rounds": 400, "batch-size": 15, "compression": 2, "epsilon": 3, "device": "cpu", "resume": True}
    out, noised, moments = folder / "out", noise.noised, random.Random(0)
    torch.set_num_threads(1)
    run(folder / "warm-up", **values | {"rounds": 2})
    accounting.calibrate(3, 0.5, 400, 1e-5)

    def logged(table, deviation, key):
        with (folder / "draws").open("a") as log:
            log.write(f"{key.hex()} {checkpoints.read_journal(out)[1]}\n")
        return noised(table, deviation, key)

    def spent():
        return checkpoints.read_journal(out)[1] if (out / "journal").exists() else -1

    noise.noised = logged
    for kill in range(21):
        target = spent() + moments.randrange(6) * bool(kill)
        if not (child := os.fork()):
            with contextlib.ExitStack() as stack:
                stack.callback(os._exit, 1)
                run(out, **values, checkpoint_every=2)
                os._exit(0)
        while kill < 20 and spent() < target and not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.001)
        if kill < 20:
            time.sleep(moments.uniform(0, 0.005))
            os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (-signal.SIGKILL if kill < 20 else 0)


def test_after_twenty_kills_the_run_finishes_within_its_epsilon_and_no_noise_repeats(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_THREADING_LAYER", "workqueue")  # OpenMP does not survive a fork
    process = multiprocessing.get_context("spawn").Process(target=_killed_again_and_again, args=[tmp_path])
    process.start()
    process.join()
    assert process.exitcode == 0
    keys, rounds = zip(*(line.split() for line in Path(tmp_path / "draws").read_text().splitlines()), strict=True)
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert len(set(keys)) == len(set(rounds)) == len(keys) <= 400  # each under a round that was already journalled
    assert 300 <= summary["updates"] < len(keys)
    assert accounting.epsilon(summary["noise_multiplier"], 0.5, len(keys), 1e-5) <= summary["epsilon"] <= 3
