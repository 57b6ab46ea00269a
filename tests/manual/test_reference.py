"""docs/reference.md has every public name, with its real signature, and the README's table has every page."""

import importlib
import inspect
import re
from functools import reduce

import pytest

from tests.manual.pages import DOCS, ROOT, blocks
from tests.test_architecture import PUBLIC

_TEXT = (DOCS / "reference.md").read_text()
SECTIONS = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", _TEXT, re.DOTALL | re.MULTILINE))


def signature_of(function):
    """As a caller sees it: with no types and no `self`."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def test_the_reference_has_the_public_modules():
    assert set(SECTIONS) == set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_has_a_modules_names_with_their_signatures(name):
    module, section = importlib.import_module(name), SECTIONS[name]
    assert sorted(re.findall(r"^### (\w+)$", section, re.MULTILINE)) == sorted(module.__all__)
    shown = re.findall(r"^([\w.]+)(\(.*?\))$", "".join(blocks(section, "text")), re.DOTALL | re.MULTILINE)
    for path, written in shown:
        real = signature_of(reduce(getattr, path.split("."), module))
        assert " ".join(written.replace('"', "'").split()) == real, path
    assert {path.partition(".")[0] for path, _ in shown} == set(module.__all__) - {"FedsketchError"}


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in DOCS.glob("*.md")}
