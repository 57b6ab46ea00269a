"""A first line that may be a row is not published, whatever other files lie beside it."""

import pytest

from fedsketch import FedsketchError
from fedsketch.commands.init import _columns
from fedsketch.settings import parse
from fedsketch.tasks import load_task

ROW = "Jane Roe,1961-03-04,positive\n"


def described(folder):
    return load_task(parse({"task": "csv", "data_dir": folder, "rounds": 0}))


def test_a_blank_file_confirms_no_header(tmp_path):
    (tmp_path / "a.csv").write_text(f"{ROW}John Doe,1950-01-02,negative\n")
    (tmp_path / "b.csv").write_text("")
    with pytest.raises(FedsketchError, match="may be a row"):
        described(tmp_path)


def test_a_site_does_not_offer_the_cells_that_two_first_rows_share(tmp_path):
    (tmp_path / "a.csv").write_text(ROW)
    (tmp_path / "b.csv").write_text("Jane Roe,1962-05-06,positive\n")
    assert _columns(tmp_path, None, None) == []


def test_a_line_that_two_files_begin_with_is_a_header(tmp_path):
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text("town,2020\nAyr,3\n")
    assert _columns(tmp_path, None, None) == ["town", "2020"]
    assert b"2020" in described(tmp_path).files["columns.toml"]
