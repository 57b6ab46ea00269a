"""Tables with no schema, from the command line and on real nodes."""

import json
import random

import pytest

from fedsketch.cli import main
from fedsketch.config.preparation import prepare
from fedsketch.engines import driver
from fedsketch.engines.local import LocalLink
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.settings import parse
from tests.staged import clients_for, play, sums_of
from tests.wiring import answering, node_for

TABLE = {"task": "csv", "label": "ill", "classes": "no,yes", "person_column": "patient", "device": "cpu"}
SERVER = TABLE | {"columns": "age,ward", "clients": 2, "noise": "worker", "rounds": 2}


def rows_of(site, people=150):
    draw = random.Random(site)
    ages = [(f"{site}{person}", draw.gauss(50, 10)) for person in range(people)]
    return [f"{id},{site},{age:.1f},{draw.choice('ab')},{'yes' if age > 50 else 'no'}\n" for id, age in ages * 2]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("patient,site,age,ward,ill\n" + "".join(rows))
    return path


@pytest.mark.parametrize("by_column", [False, True])
def test_a_person_with_many_rows_moves_no_sum_by_more_than_one(tmp_path, by_column):
    def sums(name, extra, **values):
        north, south = rows_of("north", 20), rows_of("south", 20)
        north[5:5], north[30:30] = extra[:4], extra[4:]
        files = {"all": south[:9] + north + south[9:]} if by_column else {"north": north, "south": south}
        for file, rows in files.items():
            write(tmp_path / name / f"{file}.csv", rows)
        own = {"data_dir": tmp_path / name, "columns": "age,ward", "client_column": "site" if by_column else None}
        job = prepare(parse(TABLE | own | {"holdout": 0, "clip_norm": 1e-3} | values), "local")
        made = sums_of(clients := clients_for(job))
        play(job.server, LocalLink([clients]), [None, 0])
        return [made[0] * 1e3, made[1] * 1e3, *made[2:]]

    def moved(**values):
        extra = [f"{id},north,99,a,yes\n" for id in ("7", "07", "7.0", " 7") * 2]
        return [float((a - b).norm()) for a, b in zip(sums("a", [], **values), sums("b", extra, **values), strict=True)]

    assert moved() == pytest.approx([1, 0, 1, 0], abs=1e-3)
    assert moved(person_column=None) == pytest.approx([8, 0, 8, 0], abs=1e-2)


def site(folder, number, **own):
    name = ("north", "south")[number]
    ledger = Ledger.create(folder / f"{name}.ledger", LedgerTerms(9, 1e-5, "person", "nobody"))
    files = {"data_dir": write(folder / f"{name}.csv", rows_of(name)), "ledger": ledger.path}
    node = node_for(number, 2, TABLE | files | own)
    return node, ledger


def test_a_server_with_no_data_trains_real_nodes_as_the_plan_foretells(tmp_path, capsys):
    (north, ledger), (south, _) = site(tmp_path, 0, ignore="site,note*"), site(tmp_path, 1, columns="age,ward,site")
    values = SERVER | {"epsilon": 8, "out": tmp_path / "run"}
    assert main(["plan", "--json", *(f"--{key.replace('_', '-')}={value}" for key, value in values.items())]) == 0
    forecast = json.loads(capsys.readouterr().out)
    driver.drive(prepare(parse(values), "local"), LocalLink(map(answering, (north, south))), quiet=True)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["unit"], summary["updates"], summary["epsilon"]) == ("person", 2, forecast["epsilon"])
    assert summary["upload_bytes"] == forecast["upload_bytes"]
    assert 8 < ledger.epsilon_of(ledger.statement()[1]) < 8.2
    for real, foretold in zip(summary["stages"], forecast["stages"], strict=True):
        assert real["noise_multiplier"] == foretold["noise_multiplier"] == foretold["client_noise_multiplier"]
        for way in ("upload", "download"):
            excess = foretold[f"{way}_bytes"] - real[f"{way}_bytes"]
            assert excess == 0 if foretold[f"{way}_is_exact"] else excess >= 0, (real, way)


@pytest.mark.parametrize(
    ("asked", "own", "refusal"),
    [
        ({}, {}, ""),
        ({"label": "site"}, {}, "label or classes"),
        ({"classes": "no,maybe"}, {}, "label or classes"),
        ({"classes": None}, {}, "label or classes"),
        ({"person_column": "site"}, {}, "person-column"),
        ({"person_column": None}, {}, "person-column"),
        ({}, {"ignore": "W*"}, "leave out"),
        ({}, {"columns": "age"}, "leave out"),
    ],
)
def test_a_real_node_takes_only_its_own_label_classes_people_and_columns(tmp_path, asked, own, refusal):
    server = prepare(parse(SERVER | asked), "local").server
    (hello,) = site(tmp_path, 0, **own)[0].answer([server.start()])
    said = wire.unpack_bytes(wire.decode(hello).tensors["refusal"]).decode()
    assert refusal in said and bool(said) == bool(refusal)


@pytest.mark.parametrize("missing", ["columns", "clients"])
def test_a_server_with_no_data_names_what_it_lacks(missing):
    with pytest.raises(FedsketchError, match=f"--{missing}"):
        prepare(parse(SERVER | {missing: None}), "local")
