"""A text's examples stay as they are when another part of it is edited."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsketch import FedsketchError
from fedsketch.cli import main
from fedsketch.config.nodes import local_settings
from fedsketch.config.preparation import prepare
from fedsketch.settings import parse, read_file
from fedsketch.tasks.language import Language
from fedsketch.tasks.passages import CONTEXT, passages

TEXTS = st.text("ab é\n", max_size=300)


def prose(seed, words, gaps=" "):
    draw = random.Random(seed)
    return "".join("".join(draw.choices("abcdefgh", k=draw.randint(1, 8))) + draw.choice(gaps) for _ in range(words))


@given(TEXTS, st.integers(1, 40))
def test_passages_hold_the_whole_text_and_none_is_too_long(text, longest):
    cut = passages(text, longest)
    assert "".join(cut) == text and all(0 < len(passage) <= longest for passage in cut)


def spans(text, longest):
    start = 0
    for passage in passages(text, longest):
        yield start, start + len(passage)
        start += len(passage)


@pytest.mark.parametrize("gaps", [" ", "     \n", "x"], ids=["one line", "lines", "no gaps"])
@pytest.mark.parametrize("longest", [31, 32])
def test_an_edit_leaves_the_passages_beyond_the_stated_reach(gaps, longest):
    text, draw, reach = prose(0, 300, gaps), random.Random(1), 2 * longest + CONTEXT
    for _ in range(50):
        start, cut, new = draw.randrange(len(text)), draw.randrange(30), draw.choice(["", "q", "q q\nq"])
        edited = set(spans(text[:start] + new + text[start + cut :], longest))
        for first, last in spans(text, longest):
            if first < start - reach:
                assert (first, last) in edited
            elif last > start + cut + reach:
                assert (first + len(new) - cut, last + len(new) - cut) in edited


def examples(text, **options):
    return Counter(map(tuple, Language("", None, str.encode, 0, **options).windows([text])[1].tolist()))


def test_a_paragraph_has_the_same_examples_wherever_it_stands():
    a, b, c = (prose(seed, words) + "\n\n" for seed, words in enumerate((3, 200, 20)))
    assert examples(a + b + c) == examples(c + a) + examples(b)


def test_an_edit_changes_a_few_examples_and_little_is_padding():
    text = prose(0, 3000)
    edited = text[:40] + text[60:]
    assert (examples(text) - examples(edited)).total() <= 16
    assert (examples(text, longest_passage=None) - examples(edited, longest_passage=None)).total() > 500
    assert len(text) / (32 * examples(text).total()) > 0.85


def test_a_run_from_before_the_setting_keeps_its_windows(tmp_path):
    (tmp_path / "a.txt").write_text("one\n\ntwo\n\nthree\n")
    out, flags = tmp_path / "out", ["--task=text", f"--data-dir={tmp_path / 'a.txt'}", "--rounds=2", "--compression=1"]
    assert main(["run", *flags, "--windows=fixed", "--stop-after=1", f"--out={out}"]) == 0
    for name, setting in (("journal", '"windows": "fixed", '), ("settings.toml", 'windows = "fixed"\n')):
        stored = (out / name).read_text()
        assert setting in stored
        (out / name).write_text(stored.replace(setting, ""))
    old = read_file(out / "settings.toml")
    new = {"task": "text", "data_dir": tmp_path / "a.txt", "rounds": 2}
    jobs = [prepare(parse(values), "local") for values in (old, {"resume": True, "out": out}, new)]
    assert [len(job.task.client_data(0)[0]) for job in jobs] == [1, 1, 3]
    assert jobs[2].settings.windows == "paragraphs" and "of one paragraph" in jobs[2].task.example
    assert main(["run", f"--config={out / 'settings.toml'}", "--resume", f"--out={out}"]) == 0
    assert "may shift all the later windows" in json.loads((out / "summary.json").read_text())["privacy_statement"]


def test_a_node_with_a_ledger_takes_fixed_windows_only_from_its_operator():
    own, asked = {"task": "text", "data_dir": "data", "ledger": "own"}, parse({"task": "text", "windows": "fixed"})
    with pytest.raises(FedsketchError, match="asks for windows fixed"):
        local_settings(asked, parse(own))
    assert local_settings(asked, parse(own | {"windows": "fixed"})).windows == "fixed"
