import csv
import re
from pathlib import Path

import pytest

from experiments.sites.consortium import free_port
from tests import processes


@pytest.mark.engine
def test_the_tutorial_takes_three_sites_from_files_to_predictions(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "deployment.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("8443", str(free_port()))
    (tmp_path / "tutorial.sh").write_text(script)
    code, output = processes.run(["bash", "-c", "echo y | bash -e tutorial.sh"], tmp_path)
    assert code == 0 and "Take part?" in output and "for server hub" in output, output
    with (tmp_path / "new.csv").open() as truth, (tmp_path / "scores.csv").open() as scores:
        pairs = zip(csv.DictReader(truth), csv.DictReader(scores), strict=True)
        right = [row["diagnosis"] == scored["prediction"] for row, scored in pairs]
    assert sum(right) / len(right) > 0.7
    assert "3 sites: north, south, west" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert all(len(list(tmp_path.glob(f"{site}/runs/*/report.html"))) == 1 for site in ("north", "south", "west"))
