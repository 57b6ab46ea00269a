"""Programs written against the release's public names keep working."""

import pkgutil

import pytest

from tests.release import RECORDED, programs, surface
from tests.release.comparing import differences, load

SIGNATURES = load(RECORDED / "surface.json")["signatures"]


@pytest.mark.parametrize("name", programs.PROGRAMS)
@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
def test_a_program_sees_what_it_saw_under_the_release(name, copy_of, expected, monkeypatch):
    copy_of("files")
    if name == "train":
        # The release's default clip norm gave risks many times too low. A given learning rate still gets that norm,
        # so this is the one that the release chose here.
        monkeypatch.setitem(programs._SHORT, "lr", 2.08)
    may_grow = name == "train"  # its summary has further metrics
    assert differences(programs.PROGRAMS[name](), expected["programs"][name], may_grow=may_grow) == []


def test_every_released_parameter_keeps_its_name_kind_position_and_default():
    today = {name: surface.parameters_of(pkgutil.resolve_name(name)) for name in SIGNATURES}
    assert {name: found for name in today if (found := surface.breaks(today[name], SIGNATURES[name]))} == {}


@pytest.mark.parametrize(
    ("compatible", "today"),
    [
        (True, lambda a, b=1, new=0, *, newer=0, c=2: None),
        (True, lambda a=0, b=1, *, c=2: None),
        (False, lambda a, b, *, c=2: None),
        (False, lambda a, new=0, b=1, *, c=2: None),
        (False, lambda renamed, b=1, *, c=2: None),
        (False, lambda a, *, b=1, c=2: None),
        (False, lambda a, b=1, *, c=3: None),
        (False, lambda a, b=1: None),
        (False, lambda a, b=1, *, c=2, new: None),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(compatible, today):
    released = surface.parameters_of(lambda a, b=1, *, c=2: None)
    assert (surface.breaks(surface.parameters_of(today), released) == []) == compatible
