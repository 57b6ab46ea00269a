"""Tables without a schema, in every format."""

import datetime

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from fedsketch import FedsketchError
from fedsketch.tasks.tables import raw

NAN = float("nan")
TEXT = """id,n,x,town,day,ok,y
9007199254740993,7,1.234,Zürich,1970-01-11,TRUE,yes
9007199254740992,?,-0.10,"New
York",1969-12-31 12:00,false,no
9007199254740993,8.0,NA,,,true,yes
"""
FRAME = {
    "id": ["9007199254740993", "9007199254740992", "9007199254740993"],
    "n": [7, None, 8],
    "x": [1.234, -0.1, NAN],
    "town": ["ZÜRICH ", "New York", None],
    "day": [datetime.datetime(1970, 1, 11), datetime.datetime(1969, 12, 31, 12), None],
    "ok": [True, False, True],
    "y": ["yes", "no", "yes"],
}
INPUTS = ["n", "x", "town", "day", "ok"]
NUMBERS = [[7, 1.234, NAN, 10, NAN], [NAN, -0.1, NAN, -0.5, NAN], [8, NAN, NAN, NAN, NAN]]
CELLS = [
    ["7", "1.234", "zürich", "1970-01-11", "true"],
    ["", "-.1", "new york", "31.12.1969 12:00:00", "false"],
    ["8", "", "", "", "true"],
]


def sheet_of(folder, text):
    (folder / "a.csv").write_text(text)
    return raw.read_sheet(folder / "a.csv", [])


def saved(path, frame, kind):
    if kind == "xlsx":
        frame.to_excel(path, index=False, startrow=2, startcol=1)
    else:
        frame.astype({"id": "int64", "x": "float32", "town": "category", "n": "Int8"}).to_parquet(path)
    assert raw.column_names(path) == list(FRAME)
    return raw.read_sheet(path, INPUTS)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["csv", "parquet", "xlsx", "frame", "objects"])
def test_every_format_gives_the_same_tensors(tmp_path, kind):
    frame, sheet = pandas.DataFrame(FRAME, dtype=object if kind == "objects" else None), sheet_of(tmp_path, TEXT)
    persons = raw.person_ids(sheet, "id")
    if kind != "csv":
        sheet = raw.from_frame(frame) if kind in ("frame", "objects") else saved(tmp_path / f"a.{kind}", frame, kind)
    table = raw.read(sheet, INPUTS, label="y", classes=["no", "yes"], person="id")
    torch.testing.assert_close(table.numbers, torch.tensor(NUMBERS), equal_nan=True, rtol=0, atol=0)
    assert table.hashes.dtype == torch.int32 and table.hashes.tolist() == [list(map(raw.hash_of, x)) for x in CELLS]
    assert table.labels.tolist() == [1, 0, 1] and torch.equal(table.persons, persons)
    assert persons[0] == persons[2] != persons[1]


def test_hashes_never_change_and_are_well_mixed():
    texts = ["7", "2020-01-01", "Zürich", "n/a", " "]
    assert list(map(raw.hash_of, texts)) == [2113744822, 833026625, 1114092518, 0, 0]
    frame = pandas.DataFrame({"n": range(4096), "code": [f"v{i}" for i in range(4096)]})
    for hashes in raw.read(raw.from_frame(frame), ["n", "code"]).hashes.T.numpy():
        assert len(set(hashes)) == 4096 and hashes.min() > 0
        assert all(chisquare(np.bincount(x, minlength=64)).pvalue > 1e-3 for x in (hashes % 64, hashes >> 25))


ODD = ["1,234", "1.234", "1,5", "1e999", "inf", "-1e31", "Total", "2024-02-30", "1/2/2024", "", "9" * 400, "0"]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.sampled_from(ODD) | st.text(st.characters(codec="utf-8"), max_size=4), min_size=1, max_size=6))
def test_a_cell_is_read_alone_and_never_refused(texts):
    def read(cells):
        table = raw.read(raw.from_frame(pandas.DataFrame({"a": cells, "b": 1})), ["a"])
        return torch.cat([table.numbers.double(), table.hashes], 1)

    together = read(texts)
    torch.testing.assert_close(together, torch.cat([read([x]) for x in texts]), equal_nan=True, rtol=0, atol=0)
    assert not together.isinf().any() and together[:, 1].tolist() == list(map(raw.hash_of, texts))


@pytest.mark.parametrize(
    ("text", "numbers", "words"),
    [
        ("a;b\n1,015;x\n1.015;x\n", [1.015, 1.015], "line 3: '1.015' .* thousands separator"),
        ('a,b\n"1,015",x\n"1,5",x\n', [1015, 1.5], "line 2: '1,015' .* decimal comma"),
        ("a,b\n01/02/2024,x\n", [NAN], "no date of the form"),
        ("a,b\n250,x\n250.0,x\nV45,x\n", [250, 250, NAN], "another spelling; 2 such"),
        ("a,b\n1,x\nTotal,x\n", [1, NAN], "line 3: 'Total' looks like a row of totals"),
    ],
)
def test_the_operator_is_warned_of_a_doubtful_cell(tmp_path, text, numbers, words):
    with pytest.warns(UserWarning, match=words):
        found = raw.read(sheet_of(tmp_path, text), ["a"]).numbers[:, 0]
    torch.testing.assert_close(found, torch.tensor(numbers, dtype=torch.float32), equal_nan=True)


def test_a_row_needs_its_label_and_its_person(tmp_path):
    sheet = sheet_of(tmp_path, "a,b\n1.5,p\n\n2,NA\n")
    assert raw.labels(sheet, "a", None).tolist() == [1.5, 2]
    with pytest.raises(FedsketchError, match="line 4: column 'b' names no person"):
        raw.person_ids(sheet, "b")
    with pytest.raises(FedsketchError, match="line 4: the label 'b' is missing"):
        raw.labels(sheet, "b", ["p", "q"])
    with pytest.raises(FedsketchError, match="line 2: 'p' in column 'b' is not a plain number"):
        raw.labels(sheet, "b", None)


@pytest.mark.parametrize(("text", "rows"), [("a,b\n1,2\n,\n\n3,4\n", 3), ("a\n1\n\n3\n", 3), ("a,b\n", 0)])
def test_a_prediction_keeps_empty_rows(tmp_path, text, rows):
    numbers = raw.read(sheet_of(tmp_path, text), ["a"], keep_empty=True).numbers
    assert numbers.shape == (rows, 1) and numbers.nan_to_num()[:, 0].tolist() == [1, 0, 3][:rows]
