"""The commands that make and change a consortium's files."""

import configparser
import shlex
import stat
from pathlib import Path

import pytest

from experiments.sites.consortium import Consortium, made_up_table
from fedsketch.cli import _parser, main
from fedsketch.config.offers import Offer, with_offers
from fedsketch.config.sites import SiteFolder
from fedsketch.errors import FedsketchError
from fedsketch.federation import roster
from fedsketch.settings import parse

ROOT = Path(__file__).parents[3]


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Consortium(tmp_path, [made_up_table(tmp_path / f"{number}.csv", number, 5) for number in range(2)])


def fingerprint():
    return roster.read(roster.Roster, Path("hub/roster.toml")).fingerprint


def test_secrets_are_their_owners_alone_and_stay_out_of_public_files(group):
    assert stat.S_IMODE(Path("site00/signing.key").stat().st_mode) == 0o600
    assert "PRIVATE" not in Path("site00/site00.card").read_text() + group.roster.read_text()


def test_the_fingerprint_follows_the_keys_and_not_the_address_or_the_way_the_file_is_saved(group):
    before = fingerprint()
    assert main(["roster", "hub", "--address", "hub.example.org:1"]) == 0
    group.roster.write_bytes(b"\xef\xbb\xbf" + group.roster.read_bytes().replace(b"\n", b"\r\n"))
    seen = [fingerprint()]
    for command in ("rekey hub", "roster hub --remove site01", "rekey site01", "roster hub --add site01/site01.card"):
        assert main(command.split()) == 0
        seen.append(fingerprint())
    assert seen[0] == before and len(set(seen)) == 4


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("init site site00 --epsilon 8", "never overwritten"),
        ("init site new --epsilon 0", "epsilon"),
        ("init site new --epsilon 8 --data-dir nowhere", "does not exist"),
        ("init site new --epsilon 8 --data-dir 0.csv --person-column id", "id"),
        ("init server new --address hub site00/site00.card", "host:port"),
        ("init server new --address hub:1 site00/site00.card site00/site00.card", "the same name"),
        ("init server new --address hub:1 site00/site.toml", "not a valid card"),
        ("roster hub --remove nobody", "has no site nobody"),
        ("roster hub --add site00/site00.card", "--replace"),
        ("join hub hub/roster.toml", "not a site's folder"),
        ("serve site00 --task csv", "roster.toml"),
        ("serve hub --data-dir 0.csv --task csv", "site.toml"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(group, capsys, command, words):
    before = fingerprint()
    assert main(command.split()) == 2
    assert words in capsys.readouterr().err and fingerprint() == before and not Path("new").exists()


def test_a_misspelt_policy_is_refused(group):
    with Path("site00/site.toml").open("a") as file:
        file.write("smalest-cohort = 5\n")
    with pytest.raises(FedsketchError, match="smalest-cohort"):
        SiteFolder.open(Path("site00"))


def test_the_servers_defaults_fit_the_strictest_site():
    asked, usual = parse({"task": "csv", "label": "y"}), Offer(columns=["a", "b", "y"])
    strict = Offer(columns=["Y", "a"], unit="person", person_column="id", smallest_cohort=4, colluders=2)
    settings = with_offers(asked, {"n": usual, "s": strict, "e": usual, "w": usual}, 4)
    assert (settings.unit, settings.noise, settings.colluders, settings.quorum) == ("person", "shared", 2, 1)
    assert "b" not in settings.columns
    assert with_offers(asked, {"n": usual, "s": usual.model_copy(update={"trust": "nobody"})}, 2).noise == "worker"


@pytest.mark.parametrize("unit", ["server/fedsketch-server.service", "clients/fedsketch-site.service"])
def test_a_service_runs_a_command_that_exists(unit):
    file = configparser.ConfigParser(interpolation=None, strict=False)
    file.read(ROOT / unit)
    assert _parser().parse_args(shlex.split(file["Service"]["ExecStart"])[1:]).command in ("serve", "join")


def test_a_first_line_that_may_be_a_row_is_never_published(group, capsys):
    Path("bare.csv").write_text("Jane Roe,1961-03-04,positive\nJohn Doe,1950-01-02,negative\n")
    assert main(["init", "site", "new", "--epsilon", "8", "--data-dir", "bare.csv"]) == 0
    assert "Jane" not in Path("new/site.toml").read_text() and "may be a row" in capsys.readouterr().out
    assert main(["describe", "--task", "csv", "--data-dir", "bare.csv", "--out", "run"]) == 2
    assert "may be a row" in capsys.readouterr().err and not Path("run").exists()
