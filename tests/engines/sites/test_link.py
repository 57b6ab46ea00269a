"""The real commands, over gRPC on loopback."""

import contextlib
import json
import shutil

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from experiments.sites import faults
from experiments.sites.consortium import JOB, Consortium, made_up_table, quietly
from fedsketch.cli import main
from fedsketch.engines.sites import stream
from fedsketch.engines.sites.connection import Connection, Unreachable
from fedsketch.engines.sites.listener import Listener
from fedsketch.engines.sites.stream import Greeting
from fedsketch.errors import FedsketchError
from fedsketch.federation import roster
from fedsketch.federation.clients import hello
from fedsketch.privacy.ledger import Ledger


@pytest.fixture
def group(tmp_path):
    tables = [made_up_table(tmp_path / f"{number}.csv", number) for number in range(4)]
    with contextlib.closing(Consortium(tmp_path, tables)) as group:
        yield group


def members_of(group):
    return roster.read(roster.Roster, group.roster)


def listening(group, hub="hub"):
    identity = roster.Identity(group.folder / hub)
    members = members_of(group).model_copy(update={"server": identity.card})
    return contextlib.closing(Listener(identity, members, members.address))


@contextlib.contextmanager
def session_of(group, name, most_bytes=2**24, **greeting):
    members = members_of(group)
    with (
        contextlib.closing(Connection(roster.Identity(group.folder / name), members, most_bytes)) as connection,
        connection.session(Greeting(roster=members.fingerprint, **greeting)) as session,
    ):
        yield session


def check(group, name, capsys, file=None):
    capsys.readouterr()
    return main(["join", str(group.folder / name), str(file or group.roster), "--check"]), capsys.readouterr().err


@given(st.lists(st.integers(1, 40), max_size=4))
def test_messages_of_any_size_survive_their_chunks(sizes):
    batch = [bytes([size]) * size for size in sizes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "CHUNK", 8)
        assert list(stream.messages_in(stream.chunks_of(batch), lambda: 40)) == [*batch, stream.ENDS_BATCH]


def test_a_check_tests_the_data_and_the_connection_and_spends_nothing(group, capsys):
    assert "no connection" in check(group, "site00", capsys)[1]
    with listening(group) as link:
        code, said = check(group, "site00", capsys)
        assert code == 0 and "400 rows" in said and not link.nodes()
        (group.folder / "0.csv").write_text("age,ill\n1,no\n")
        code, said = check(group, "site00", capsys)
        assert code == 2 and "weight" in said
    assert not Ledger(group.folder / "site00" / "site.ledger").statement()[1]


def test_a_wrong_server_is_refused(group, capsys):
    quietly("init", "server", group.folder / "other", "--address", "127.0.0.1:1", group.folder / "site00/site00.card")
    with listening(group, "other") as link:
        code, said = check(group, "site00", capsys)
        assert code == 2 and "is not the roster's server" in said and not link.nodes()


@pytest.mark.parametrize("change", ["removed", "rekeyed"])
def test_a_site_is_turned_away_once_its_key_has_left_the_roster(group, capsys, change):
    old, stolen = shutil.copy(group.roster, group.folder / "old.toml"), group.folder / "stolen" / "site00"
    shutil.copytree(group.folder / "site00", stolen)
    if change == "removed":
        quietly("roster", group.folder / "hub", "--remove", "site00")
    else:
        quietly("rekey", group.folder / "site00")
        quietly("roster", group.folder / "hub", "--replace", group.folder / "site00" / "site00.card")
    with listening(group) as link:
        code, said = check(group, "stolen/site00", capsys, old)
        assert code == 2 and "on its roster" in said and not link.nodes()
        assert "get the same roster.toml" in check(group, "site01", capsys, old)[1]
        assert check(group, "site00", capsys)[0] == (2 if change == "removed" else 0)


def test_another_release_is_named(group):
    refused = pytest.raises(FedsketchError, match=r"and the site 0\.0\.1: install the same")
    with listening(group), refused, session_of(group, "site00", release="0.0.1"):
        pass


def test_a_caller_without_a_certificate_reaches_nothing(group):
    members = members_of(group)
    credentials = grpc.ssl_channel_credentials(members.server.certificate.encode())
    options = [("grpc.ssl_target_name_override", roster.TLS_NAME)]
    with listening(group) as link, grpc.secure_channel(members.address, credentials, options) as channel:
        call = channel.stream_stream(f"/{stream.SERVICE}/{stream.METHOD}")
        with pytest.raises(grpc.RpcError):
            next(call(iter([Greeting(roster=members.fingerprint).encode()])))
        assert not link.offers


def test_a_site_hangs_up_on_a_message_beyond_its_limit(group):
    with listening(group) as link, session_of(group, "site00", most_bytes=3 * 10**6) as session:
        group.wait_for(link.nodes)
        link.send(0, [b"x" * 3 * 10**6, b"x" * (3 * 10**6 + 1)])
        messages = session.next_batch()
        assert len(next(messages)) == 3 * 10**6
        with pytest.raises(Unreachable, match="more than 3,000,000 bytes"):
            next(messages)


_MISCHIEF = {
    "more than": list(stream.chunks_of([b"x" * 2**23])),
    "malformed chunk": [b"\x77junk"],
    "its own place": list(stream.chunks_of([hello(range(1, 0, 4))])),
    "more than it was asked for": list(stream.chunks_of([b"junk"] * 20)),
}


@pytest.mark.engine
def test_a_run_goes_on_past_a_site_that_misbehaves_and_every_site_gets_the_result(group):
    group.serve(*JOB)
    for name in group.names[:3]:
        group.join(name, "--accept")
    for fault, chunks in _MISCHIEF.items():
        _misbehave(group, chunks, fault)
    group.join("site03", "--accept")
    group.require_success()
    summary = group.summary()
    assert summary["epsilon_against_cheating_server"] == summary["epsilon"] <= 3 and summary["metrics"]["auroc"] > 0.8
    for name in group.names:
        own = group.copy_at(name)
        assert (own / "model.safetensors").read_bytes() == (group.folder / "run" / "model.safetensors").read_bytes()
        assert json.loads((own / "summary.json").read_text())["epsilon"] == summary["epsilon"]
        assert json.loads((own / "own-scores.json").read_text())["metrics"]["auroc"] > 0.8
        (spending,) = Ledger(group.folder / name / "site.ledger").trail()
        assert (spending.run, spending.entry.server) == (own.name, "hub") and "csv" in spending.entry.purpose


def _misbehave(group, chunks, fault):
    def is_thrown_out():
        try:
            with session_of(group, "site03", offer={"columns": ["age", "weight", "ill"]}) as session:
                list(session.next_batch())
                for chunk in chunks:
                    session._outbox.put(chunk)
                list(session.next_batch())
        except Unreachable as error:
            return fault in str(error)

    group.wait_for(is_thrown_out)


@pytest.mark.engine
def test_a_run_goes_on_without_a_site_that_declines(group):
    group.serve(*JOB)
    for name in group.names:
        group.join(name, *["--accept"] * (name != "site02"))  # its standard input is empty
    assert group.exit_code("site02") == 2 and "--accept takes every run" in group.output("site02")
    group.require_success("hub", "site00", "site01", "site03")
    assert "site02 takes no part: the site's operator has declined" in group.output("hub")
    assert not (group.folder / "site02" / "runs").exists()


@pytest.mark.engine
def test_runs_outlast_kills_and_cuts_and_nothing_is_used_twice_or_left_unpaid(tmp_path):
    result = faults.measure(tmp_path, kills=4, longest_silence=0.5)
    assert result["runs"] == result["finished"] == result["at every site"]
    assert result["releases"] > 50 and result["repeated"] == result["unpaid"] == 0

    notes = tmp_path / "site00" / faults.witness.FILE
    notes.write_text(2 * notes.read_text())  # the control
    verdict = faults.witness.verdict([notes.parent])
    assert verdict.repeated and verdict.unpaid
