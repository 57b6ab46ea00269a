"""Task csv: formats, encodings, limits, and what its operator is warned of."""

import io
import os

import openpyxl
import pandas
import pytest
import torch

import fedsketch
from fedsketch import FedsketchError
from fedsketch.config.nodes import local_settings
from fedsketch.settings import parse
from fedsketch.tasks import limits
from fedsketch.tasks.tables import delimited
from fedsketch.tasks.tables.features import features
from fedsketch.tasks.tables.schema import Schema
from fedsketch.tasks.tables.sheets import read_sheet
from fedsketch.tasks.tables.typed import from_frame
from tests.tasks.test_tables import CLEAN, EXPECTED, SCHEMA, load, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def derived(folder, public, site=None, name="public.csv"):
    data, test = write(folder / "data" / "a.csv", site or public), write(folder / name, public)
    return fedsketch.load_task("csv", data_dir=data.parent, test_data=test, label="y")


@pytest.mark.parametrize(("suffix", "save"), [("parquet", "to_parquet"), ("xlsx", "to_excel")])
def test_stored_numbers_are_read_whatever_the_decimal_mark(tmp_path, suffix, save):
    path, schema = tmp_path / f"a.{suffix}", write(tmp_path / "schema.toml", 'decimal = ","\n' + SCHEMA)
    getattr(pandas.read_csv(io.StringIO(CLEAN.replace("1.75", "1.751"))), save)(path)
    inputs, labels = fedsketch.load_task("csv", data_dir=path, schema=schema).client_data(0)
    torch.testing.assert_close((inputs, labels), EXPECTED, atol=0.0011, rtol=0)
    with pytest.raises(FedsketchError, match=f"cannot read .*a.{suffix} as"):
        fedsketch.load_task("csv", data_dir=write(path, CLEAN), schema=schema)


def test_a_workbook_must_hold_one_table_of_a_size_that_fits(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes", "on this file"])
    book.create_sheet("2024").append(["a", "b"])
    book.save(path)
    assert read_sheet(path, "ab").header == ["a", "b"]
    book.create_sheet("2025").append(["a", "b"])
    book.save(path)
    with pytest.raises(FedsketchError, match="worksheets '2024', '2025'"):
        read_sheet(path, "ab")
    book["2025"]["XFD4000"] = 1
    book.save(path)
    with pytest.raises(FedsketchError, match="reaches to the cell XFD4000"):
        read_sheet(path, "ab")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
def test_a_declared_encoding_is_read(tmp_path, encoding):
    torch.testing.assert_close(load(tmp_path, CLEAN.encode(encoding), encoding=encoding).client_data(0), EXPECTED)


def test_a_wrong_encoding_is_named_and_a_node_chooses_its_own(tmp_path):
    for encoding, words in [("base64", "there is no encoding base64"), ("utf-32", "not text in the declared")]:
        with pytest.raises(FedsketchError, match=words):
            load(tmp_path, "a,b\n1,2\n", encoding=encoding)
    with pytest.warns(UserWarning, match="looks like UTF-8"), pytest.raises(FedsketchError, match="no header"):
        load(tmp_path, CLEAN, encoding="latin-1")
    asked, own = parse({"task": "csv", "encoding": "utf-16"}), parse({"task": "csv", "data_dir": tmp_path})
    assert local_settings(asked, own).encoding is None


def test_a_public_decimal_point_does_not_make_thousands_of_a_sites_commas(tmp_path):
    public = "x\ty\n1.015\ta\n1.02\tb\n"
    with pytest.raises(FedsketchError, match="line 2: '1,015' may hold a decimal mark"):
        derived(tmp_path, public, "x;y\n1,015;a\n", "public.tsv")
    with pytest.warns(UserWarning) as caught:
        derived(tmp_path, public, "x\ty\n1,015\ta\n", "public.tsv")
    assert "1000 times too large" in str(caught[0].message)


def test_codes_that_a_schema_tells_apart_stay_apart(tmp_path):
    schema = 'label = "y"\n[columns]\ns = { categories = ["250", "250.0", "250.00"] }\ny = { categories = [0, 1] }'
    assert torch.equal(load(tmp_path, "s,y\n250,0\n250.0,1\n250.00,1\n", schema).client_data(0)[0], torch.eye(3))
    with pytest.warns(UserWarning, match="spells 250 in 2 ways"):
        derived(tmp_path, "s,y\n250,a\n250.0,b\nV45,a\nE11,b\n")


@pytest.mark.parametrize("public", ["x,y\n1,02\n2,01\n", "x,y\n1,+1\n2,-1\n", "op,x,y\ntotal,1,b\npartial,2,a\n"])
def test_a_public_file_fits_its_own_schema(tmp_path, public):
    task = derived(tmp_path, public)
    assert task.client_data(0)[1].tolist() == task.test_data[1].tolist() == [1, 0]


@pytest.mark.parametrize("last", ["Total,3,a", "Total,9,", "Subtotal,9,a"])
def test_a_public_row_of_totals_is_refused(tmp_path, last):
    with pytest.raises(FedsketchError, match=r"line 4: .* row of totals"):
        derived(tmp_path, f"op,x,y\np,1,a\nq,2,b\n{last}\n")


def test_the_operator_is_warned_of_another_unit_and_of_an_id(tmp_path):
    with pytest.warns(UserWarning, match=r"line 3: '3000' in column 'Größe' is far off .* range \[0.0, 4.0\]; 1 such"):
        load(tmp_path, CLEAN.replace("3,900", "3000,900"))
    with pytest.warns(UserWarning, match="column 'nr' .* if it is an id"):
        derived(tmp_path, "nr,x,y\n" + "".join(f"{i},{i % 7},{i % 2}\n" for i in range(60)))


@pytest.mark.parametrize(
    ("name", "more", "words"),
    [("b", "", "the same content"), ("a (1)", "\n", "like a copy"), ("A - Copy (2)", "\n", "like a copy")],
)
def test_the_operator_is_warned_of_a_copy(tmp_path, name, more, words):
    for empty in "cd":
        write(tmp_path / "data" / f"{empty}.csv", CLEAN.split("\n")[0])
    write(tmp_path / "data" / "e.csv", CLEAN.replace("900", "901"))
    assert load(tmp_path, CLEAN).clients == 4
    write(tmp_path / "data" / f"{name}.csv", CLEAN + more)
    with pytest.warns(UserWarning, match=words):
        load(tmp_path, CLEAN)


def test_a_name_that_cannot_be_used_is_refused(tmp_path):
    write(tmp_path / "data" / os.fsdecode(b"z\xfc.csv"), "")
    with pytest.raises(FedsketchError, match=r"z\\xfc.csv is not UTF-8"):
        load(tmp_path, CLEAN)
    with pytest.raises(FedsketchError, match="name too long"):
        load(tmp_path, CLEAN, test_data=tmp_path / ("x" * 300))


def test_rows_are_read_once_and_not_at_all_if_they_are_too_many(tmp_path, monkeypatch):
    read, parts = [], delimited._Body.parts
    monkeypatch.setattr(delimited._Body, "parts", lambda self: read.append(self.path.name) or parts(self))
    derived(tmp_path, "x,y\n1,a\n2,b\n").client_data(0)
    monkeypatch.setattr(limits, "most_bytes", lambda: 1000)
    with pytest.raises(FedsketchError, match=r"about 1,0\d\d rows of .* the limit is"):
        load(tmp_path, CLEAN + "1,1000.00,Bern,0\n" * 1000)
    assert read == ["public.csv", "a.csv"]


def test_features_need_no_label_and_have_a_row_for_each_row(tmp_path):
    columns = {"x": {"range": [0, 4]}, "s": {"categories": ["01", "02"]}, "y": {"categories": ["a", "b"]}}
    schema, path = Schema(label="y", columns=columns), write(tmp_path / "new.csv", "id,s,x\nTotal,02,3\n,,\nq,01,\n")
    for sheet in read_sheet(path, schema.features), from_frame(pandas.read_csv(path)):
        assert features(schema, sheet).tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
