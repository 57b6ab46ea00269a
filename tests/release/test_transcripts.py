"""Every message of a run under repeatable noise is the release's."""

import copy
import functools

import pytest

from tests.release import RECORDED, adapter, toy, transcripts
from tests.release.comparing import TOLERANCE, load
from tests.release.messages import KINDS, meaning, message_differences, parsed


@functools.cache
def recorded():
    return load(RECORDED / "transcripts.json.xz")


def differences_from(name, today):
    released = recorded()[name]
    return transcripts.transcript_differences(today, released, transcripts.tolerance_of(released["settings"]))


def played(name, jitter=0.0, **changes):
    settings = recorded()[name]["settings"]
    # The release's `auto` gave up accuracy to shrink even a tiny message, which now has to be asked for.
    floor = {"least_bytes": 0} if settings.get("compression") == "auto" else {}
    return transcripts.play(settings | floor | changes, jitter)


@pytest.mark.parametrize("name", transcripts.CASES)
def test_a_run_sends_what_the_release_sent(name):
    assert differences_from(name, played(name)) == []


ONE_OF_EACH_TOLERANCE = ["fresh example worker", "fresh example shared", "fresh example server 8 bits"]


@pytest.mark.parametrize("name", [*ONE_OF_EACH_TOLERANCE, "signum client worker", "true-topk client shared"])
def test_other_rounding_passes(name):
    assert differences_from(name, played(name, jitter=1e-6)) == []


@pytest.mark.parametrize("name", ONE_OF_EACH_TOLERANCE)
@pytest.mark.parametrize("change", [{"noise_multiplier": 1.05}, {"momentum": 0.55}])
def test_another_noise_scale_or_momentum_fails_on_the_values_alone(name, change):
    today = played(name, **change)
    today["messages"][0] = recorded()[name]["messages"][0]  # the start would give the change away
    assert differences_from(name, today)


@pytest.mark.parametrize("name", ["fresh client off", "sketched-sgd client off"])
def test_another_hash_fails_on_the_values_alone(name):
    """These runs draw nothing, so the seed picks only the hash."""
    today, released = played(name, seed=99), recorded()[name]
    ours, theirs = (next(m for m in run["messages"] if m["header"]["kind"] == "upload") for run in (today, released))
    (difference,) = message_differences([ours | {"header": theirs["header"]}], [theirs], TOLERANCE)
    assert "tensors/table[" in difference


def _add(values, amount, cells=1):
    values[:cells] = [x + amount for x in values[:cells]]


@pytest.mark.parametrize(
    ("passes", "kind", "edit"),
    [
        (True, "start", lambda m: m["setup"]["plan"].update(new=1)),
        (False, "start", lambda m: m["setup"]["plan"].pop("delta")),
        (False, "start", lambda m: m["setup"]["plan"].update(noise_multiplier=1.001)),
        (False, "ask", lambda m: m["header"].update(tag=m["header"]["tag"] ^ 1)),
        (False, "ask", lambda m: m["header"].update(kind="save")),
        (False, "upload", lambda m: m["tensors"].update(loss=m["tensors"]["table.scale"])),
        (False, "upload", lambda m: m["tensors"]["table"].update(dtype="torch.int16")),
        (False, "upload", lambda m: m["tensors"]["table"]["shape"].reverse()),
        (True, "upload", lambda m: _add(m["tensors"]["table"]["levels"], 1)),
        (False, "upload", lambda m: _add(m["tensors"]["table"]["levels"], 2)),
        (False, "upload", lambda m: _add(m["tensors"]["table"]["levels"], 1, cells=10)),
        (False, "request", lambda m: _add(m["tensors"]["index"]["values"], 1)),
        (False, "update", lambda m: _add(m["tensors"]["value.scale"]["values"], float("nan"))),
    ],
)
def test_the_comparison_allows_only_a_longer_start_and_a_tie(passes, kind, edit):
    name = "sketched-sgd example worker 8 bits"
    today = copy.deepcopy(recorded()[name])
    edit(next(message for message in today["messages"] if message["header"]["kind"] == kind))
    assert (differences_from(name, today) == []) == passes


def conversation(name):
    return [bytes.fromhex(text) for text in load(RECORDED / "messages" / f"{name}.json")]


def test_a_stored_message_of_each_kind_opens_whole():
    stored = [data for name in ("memories", "secure", "lost") for data in conversation(name)]
    assert {parsed(data)[0]["kind"] for data in stored} == set(KINDS.values())
    for data in stored:
        (header, tensors), (released_header, released) = parsed(adapter.reencoded(data)), parsed(data)
        assert header == released_header and tensors.keys() == released.keys()
        assert all(x.dtype == released[name].dtype and x.equal(released[name]) for name, x in tensors.items())


@pytest.mark.parametrize("name", ["memories", "lost"])
def test_a_node_answers_the_releases_server_as_the_releases_node_did(name):
    released, answer, today = conversation(name), adapter.node(toy.task()), []
    while len(today) < len(released):  # whatever follows a node's replies is the server's
        call = released[len(today)]
        today += [call, *answer(call)]
    assert message_differences([*map(meaning, today)], [*map(meaning, released)], TOLERANCE) == []
