"""Messages and pages name installs that work. The name fedsketch on PyPI is not this project's."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from fedsketch import FedsketchError
from fedsketch.tasks.request import EXTRAS, optional

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FROM_PYPI = re.compile(
    r"""fedsketch\[|(?:pipx?3? install|uv (?:tool install|add)|uvx)(?: +-\S+)* +['"]?fedsketch(?![\w/.-])"""
)


def texts():
    folders = ("fedsketch", "docs", "examples", "experiments", "server", "clients")
    for path in [ROOT / "README.md", ROOT / "Makefile", *(x for name in folders for x in (ROOT / name).rglob("*"))]:
        if path.suffix in (".py", ".md", ".sh", ".service") or path.name == "Makefile":
            yield path.relative_to(ROOT), path.read_text(encoding="utf-8")


def test_nothing_installs_fedsketch_by_name():
    for bad in ("pip install fedsketch", "pip install -U 'fedsketch[text]'", "or fedsketch[mpi]", "uv add fedsketch\n"):
        assert FROM_PYPI.search(bad)
    assert not FROM_PYPI.search("pip install '.[text]' && pip install fedsketch-0.1.0-py3-none-any.whl")
    assert not [(path, found[0]) for path, text in texts() for found in FROM_PYPI.finditer(text)]


def test_the_extras_that_pages_name_exist():
    named = {x for _, text in texts() for found in re.findall(r"['\" ]\.\[([\w,]+)]", text) for x in found.split(",")}
    assert named and named <= set(PROJECT["optional-dependencies"])


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_package_is_refused_with_the_packages_of_its_extra(monkeypatch, extra):
    packages = " ".join(re.match(r"[\w-]+", line)[0] for line in PROJECT["optional-dependencies"][extra])
    monkeypatch.setitem(sys.modules, "absent", None)
    with pytest.raises(FedsketchError, match=f"absent is not installed: pip install {packages}$"):
        optional("absent", extra)
