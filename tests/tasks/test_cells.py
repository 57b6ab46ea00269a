"""The fast ways of reading cells and lines, against slow ones."""

import csv
import datetime
import io

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fedsketch import FedsketchError
from fedsketch.tasks.tables import blocks, dates, delimited
from fedsketch.tasks.tables.cells import Cells, readings
from fedsketch.tasks.tables.sheets import read_sheet

PIECES = ["0", "1", "23", "456", ".", ",", "-", "+", "e", " ", "'", "\u2212", "x", "٣"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), min_size=1, max_size=30))
@example(["", "1.234", "", "-1,234", "0.234", "1234.567", "1.5e3", "1e999", "1.234,5", "+.5", "5.", ".", "-", ""])
def test_a_column_of_numbers_reads_as_each_cell_does_alone(texts):
    cells = Cells(pa.array(texts))
    for mark in ".,":
        expected = np.array([readings(text.strip()).get(mark, np.nan) for text in texts])
        # Beside an exponent, a lone mark separates no thousands.
        expected[["e" in text and mark not in text and len(set(text) & set(".,")) == 1 for text in texts]] = np.nan
        np.testing.assert_array_equal(cells.numbers[mark][cells.codes], expected)


@given(st.datetimes(datetime.datetime(1000, 1, 1)), st.integers(-720, 720))
def test_a_time_is_its_days_since_1970(time, minutes):
    zoned = time.replace(tzinfo=datetime.timezone(datetime.timedelta(minutes=minutes)))
    texts = [zoned.isoformat(), str(time), f"{time:%d.%m.%Y}", "2023-02-29", "2023-13-01", "01/02/2023"]
    since = time - datetime.datetime(1970, 1, 1)
    expected = [zoned.timestamp() / 86400, since.total_seconds() / 86400, since.days, *[np.nan] * 3]
    np.testing.assert_allclose(dates.days_of(pa.array(texts)), expected, atol=1e-8, rtol=0)


def rows_of(path, text):
    path.write_text("a,b,c\n" + text)
    try:
        parts = list(read_sheet(path, "abc").blocks())
    except FedsketchError as error:
        return str(error)
    return [
        (line, *(cell.strip() for cell in row))
        for block in parts
        for line, *row in zip(block.lines, *(x.to_pylist() for x in block.columns), strict=True)
    ]


CELLS = st.sampled_from(["", "1", " x ", '"', '""', '"p,q"', ' "r"', '"s" ', 't"u', '"v""w"', '"y\nz"', "\ufeff", "\n"])


@given(st.lists(st.lists(CELLS, min_size=3, max_size=3).map(",".join), max_size=4).map("\n".join))
def test_neither_the_reader_nor_the_end_of_a_block_changes_a_row(tmp_path, text):
    whole = rows_of(tmp_path / "a.csv", text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "rows_in_a_block", lambda width: 1)
        patch.setattr(delimited, "_CHARACTERS_IN_A_CELL", 1)
        assert rows_of(tmp_path / "a.csv", text) == whole
        patch.setattr(delimited._Body, "_regular", lambda self, text: None)
        assert rows_of(tmp_path / "a.csv", text) == whole


def test_a_quoted_cell_may_hold_line_breaks(tmp_path):
    rows, text = [("1", 'say\n\n"this", then\nthat', "x"), ("2", "3", "end\nhere"), ("4", "5", "6")], io.StringIO()
    csv.writer(text).writerows(rows)
    assert rows_of(tmp_path / "a.csv", text.getvalue()) == [(2, *rows[0]), (6, *rows[1]), (8, *rows[2])]


@pytest.mark.parametrize(
    "text", ['1,"2,3\n4,5,6\n', '1,"2,3\n4,5",6\n', '1,"2\n4,5,6\n7",8\n', '1,2,"3\n4,5,6"\n', '1,"2,3\n4,"5",6\n']
)
def test_a_stray_quotation_mark_never_swallows_a_row(tmp_path, text):
    assert "line 2: a quotation mark" in rows_of(tmp_path / "a.csv", text)


def test_the_commas_of_prose_make_no_rows_of_its_lines_unless_the_tables_own_have_spaces_too(tmp_path):
    prose = "so, well, yes\none, two, three\nend"
    assert rows_of(tmp_path / "a.csv", f'"{prose}",2,3\n') == [(2, prose, "2", "3")]
    for text in ('1, "2, 3\n4, 5", 6\n', '"so, well,2,3\n4",5,6\n'):
        assert "a quotation mark" in rows_of(tmp_path / "a.csv", text)


def test_a_text_may_end_in_a_line_break_and_two_ditto_marks_are_no_text(tmp_path):
    assert rows_of(tmp_path / "a.csv", '"so, well, yes\n",2,3\n') == [(2, "so, well, yes", "2", "3")]
    assert "a quotation mark" in rows_of(tmp_path / "a.csv", '",2,3\n",5,6\n')


def test_what_is_too_large_is_refused(tmp_path, monkeypatch):
    assert "more than 131,072 characters" in rows_of(tmp_path / "a.csv", f"1,2,{'x' * 140_000}\n")
    monkeypatch.setattr(delimited, "LONGEST_LINE", 9)
    assert "more than 9 characters" in rows_of(tmp_path / "a.csv", "1,2,3456789\n")
    monkeypatch.setattr(blocks, "MOST_COLUMNS", 2)
    assert "3 columns, and the limit is 2" in rows_of(tmp_path / "a.csv", "")
