"""What --resume notices: a damaged checkpoint, another ledger, and other data."""

import dataclasses
import json
import shutil

import pytest
import safetensors.torch
import torch

from fedsketch import FedsketchError
from fedsketch.config.preparation import prepare
from fedsketch.engines import local
from fedsketch.engines.driver import drive
from fedsketch.federation import checkpoints, notes, wire
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.settings import parse
from tests.clinics import steps_paid
from tests.wiring import Recording, node_for, toy_task

RUN = {"rounds": 6, "compression": 2, "noise": "worker", "noise-multiplier": 9, "quorum": 1}
COHORTS = {"unit": "client", "clients-per-round": 1, "cohorts": "cyclic"}


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(notes, "state_folder", lambda: tmp_path / "state")


def new(path):
    return Ledger.create(path, LedgerTerms(8, 1e-5, "example", "nobody")).path


class Remote:
    """A node as Flower runs it: built anew for each letter, from the state that the last one left."""

    def __init__(self, index, task, ledger):
        self._build, self._kept = lambda: node_for(index, 3, {"ledger": ledger}, task), None

    def handle(self, data):
        node = self._build()
        if self._kept:
            node.join(wire.decode(self._kept[0])).restore(self._kept[1])
        yield from node.answer([data])
        if node.clients:
            self._kept = node.introduction, node.clients.export()


def named(task):
    return dataclasses.replace(task, client_name="abc".__getitem__)


def on_local(ledger, task=None, **values):
    local.run(parse({"out": "out", "ledger": ledger, **values}), named(task or toy_task()))


def on_nodes(ledger, task=None, **values):
    """The ledger is the nodes' own, and the server knows nothing of it."""
    link = Recording(Remote(index, named(task or toy_task()), ledger) for index in range(3))
    drive(prepare(parse({"out": "out", **values}), "local", toy_task()), link)
    return link.received


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_flipped_bit_of_a_checkpoint_goes_unnoticed(tmp_path):
    on_local(None, **RUN, stop_after=2)
    path, server = tmp_path / "out" / checkpoints.CHECKPOINT, prepare(parse(RUN), "local", toy_task()).server
    whole = path.read_bytes()
    body, version = 8 + int.from_bytes(whole[:8], "little"), whole.index(b'"format":"') + 10
    for place in [*range(body), *range(body, len(whole), 50), len(whole) - 1]:
        for bit in range(8) if place in (0, version, body - 1) else [place % 8]:
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
            with pytest.raises(FedsketchError, match=r"checkpoint\.safetensors.* damaged"):
                checkpoints.restore(path.parent, server)
    before = files_in(path.parent)
    with pytest.raises(FedsketchError, match="checksum does not match"):
        on_local(None, resume=True)
    assert files_in(path.parent) == before
    path.write_bytes(whole)
    on_local(None, resume=True)
    assert json.loads((path.parent / "summary.json").read_text())["updates"] == 6


@pytest.mark.parametrize("run", [on_local, on_nodes])
def test_a_run_without_an_id_or_a_checksum_resumes_and_is_checked_from_then_on(tmp_path, run):
    run(new(tmp_path / "a.ledger"), **RUN, stop_after=2)
    path = tmp_path / "out" / checkpoints.CHECKPOINT
    with safetensors.safe_open(path, "pt") as file:
        metadata = {"format": "1", "totals": file.metadata()["totals"]}
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))
    (tmp_path / "out" / checkpoints.RUN).unlink()
    run("a.ledger", resume=True, stop_after=4)
    with pytest.raises(FedsketchError, match=r"another ledger|its own log"):
        run(new(tmp_path / "b.ledger"), resume=True)
    run("a.ledger", resume=True)
    assert json.loads((path.parent / "summary.json").read_text())["updates"] == 6


@pytest.mark.parametrize("run", [on_local, on_nodes])
@pytest.mark.parametrize(("kind", "values"), [("file", {}), ("folder", {}), ("folder", COHORTS)])
def test_only_the_ledger_that_paid_goes_on_wherever_it_lies(tmp_path, caplog, run, kind, values):
    own = [new(tmp_path / "books" / f"{name}.ledger") for name in "abc"]
    given = "books/b.ledger" if kind == "file" else "books"
    run(given, **RUN, **values, stop_after=2)
    backup = own[1].read_bytes()
    run(given, resume=True, stop_after=5)
    right, journal = own[1].read_bytes(), (tmp_path / "out" / "journal").read_bytes()
    for wrong in (backup, new(tmp_path / "fresh").read_bytes(), own[0].read_bytes()):
        own[1].write_bytes(wrong)
        caplog.clear()
        with pytest.raises(FedsketchError) as refusal:
            run(given, resume=True)
        assert "b.ledger does not show the rounds" in (str(refusal.value) if run is on_local else caplog.text)
        assert run is on_local or "ledger" not in str(refusal.value)
        assert own[1].read_bytes() == wrong
    with pytest.raises(FedsketchError, match=r"give --ledger again|its own log"):
        run(None, resume=True)
    assert (tmp_path / "out" / "journal").read_bytes() == journal
    own[1].write_bytes(right)
    (tmp_path / "books").rename("moved")
    run(given.replace("books", "moved"), resume=True)
    assert (tmp_path / "out" / "summary.json").exists() and not files_in(tmp_path / "state")
    assert sorted(path.name for path in (tmp_path / "moved").iterdir()) == [path.name for path in own]


def test_on_another_machine_the_run_still_knows_its_ledger(tmp_path):
    on_local(ledger := new(tmp_path / "a.ledger"), **RUN, stop_after=1)
    backup = shutil.copy(ledger, "backup.ledger")
    on_local(ledger, resume=True, stop_after=2)
    shutil.rmtree("state")
    for wrong in (backup, new(tmp_path / "b.ledger")):
        with pytest.raises(FedsketchError, match="another ledger or an older copy"):
            on_local(wrong, resume=True)
    on_local(ledger, resume=True)
    assert steps_paid(Ledger(ledger)) == 6


def test_runs_with_the_same_settings_are_not_taken_for_each_other(tmp_path):
    for name in "ab":
        on_nodes(new(tmp_path / f"{name}.ledger"), **RUN, out=name, stop_after=2)
    for name in "ab":
        on_nodes(f"{name}.ledger", resume=True, out=name)
        assert steps_paid(Ledger(tmp_path / f"{name}.ledger")) == 3 * 6


def test_a_sampled_client_at_its_limit_does_not_keep_a_run_from_resuming(tmp_path):
    spent = Ledger.create(tmp_path / "books" / "a.ledger", LedgerTerms(0.5, 1e-5, "client", "nobody"))
    others = [Ledger(new(tmp_path / "books" / f"{name}.ledger")) for name in "bc"]
    on_local("books", **RUN, **COHORTS, stop_after=2)
    on_local("books", resume=True)
    assert list(map(steps_paid, [spent, *others])) == [1, 2, 2]


@pytest.mark.parametrize("run", [on_local, on_nodes])
@pytest.mark.parametrize("values", [{}, COHORTS])
@pytest.mark.parametrize("with_ledger", [False, True])
def test_the_operator_is_told_once_of_changed_data(tmp_path, caplog, run, values, with_ledger):
    ledger = new(tmp_path / "books" / "a.ledger") if with_ledger else None
    run(ledger, **RUN | {"rounds": 9}, **values, stop_after=3)
    run(ledger, resume=True, stop_after=5)
    assert "has changed" not in caplog.text
    (kept,) = tmp_path.rglob("*.digests")
    assert kept.parent.name == "state" and kept.stat().st_mode & 0o077 == 0
    run(ledger, toy_task(changed=1), resume=True)
    assert caplog.text.count("has changed") == 1 and "first of client 1" in caplog.text
    assert (tmp_path / "out" / "summary.json").exists() and not kept.exists()


def test_changed_data_changes_nothing_that_the_server_sees_but_the_tables(tmp_path):
    on_nodes(None, **RUN, stop_after=2)
    shutil.copytree("out", "copy")
    same = on_nodes(None, resume=True, stop_after=3)
    changed = on_nodes(None, toy_task(changed=1), resume=True, out="copy", stop_after=3)
    for a, b in zip(same, changed, strict=True):
        assert a == b or (wire.kind_of(a) == wire.Kind.UPLOAD and (a[:24], len(a)) == (b[:24], len(b)))
    digests = notes.Notes("digests").read(checkpoints.read_run(tmp_path / "out").id, range(3)).values()
    public = b"".join([*files_in(tmp_path / "copy").values(), *changed])
    assert len(digests) == 3 and not any(x.encode() in public or bytes.fromhex(x) in public for x in digests)


def test_data_that_is_augmented_at_random_has_not_changed(caplog):
    task, draws = toy_task(), torch.Generator().manual_seed(0)

    def augmented(client):
        x, y = task.client_data(client)
        return x + torch.randn(x.shape, generator=draws), y

    on_local(None, dataclasses.replace(task, client_data=augmented), **RUN, stop_after=2)
    on_local(None, dataclasses.replace(task, client_data=augmented), resume=True)
    assert "has changed" not in caplog.text


def test_a_state_folder_that_cannot_be_written_stops_nothing(tmp_path, caplog):
    (tmp_path / "state").touch()
    on_local(ledger := new(tmp_path / "a.ledger"), **RUN, stop_after=2)
    assert caplog.text.count("cannot keep this run's receipts") == 1
    on_local(ledger, resume=True)
    assert steps_paid(Ledger(ledger)) == 6
