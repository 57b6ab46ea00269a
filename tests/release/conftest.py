import shutil

import pytest

from tests.release import RECORDED
from tests.release.comparing import load


@pytest.fixture(scope="session")
def expected():
    """What the release made of its own files."""
    return load(RECORDED / "expected.json.xz")


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Works in an empty folder, and gives a function that copies recorded paths into it."""
    monkeypatch.chdir(tmp_path)

    def copy(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (RECORDED / name).is_dir() else shutil.copy)(RECORDED / name, tmp_path / name)

    return copy
