"""Every `fedsketch` command in the manual is one that the real parser takes."""

import re
import shlex

import pytest

from fedsketch import FedsketchError, cli
from tests.manual.pages import PAGES, ROOT, blocks

_COMMAND = re.compile(r"(?:(?<![\w./-])fedsketch |python -m fedsketch\.client\b)[^\n]*")
_ENDS = re.compile(r" (?:#|&|\d?>|\| |: )|;")


def words_of(command):
    command = _ENDS.split(command.replace("python -m fedsketch.client", "fedsketch run"))[0]
    return shlex.split(command)[1:]


def whole_commands(text):
    """Those in shell blocks and in indented ones, less the files that a block writes."""
    code = "".join(blocks(text, "sh")) + "".join(re.findall(r"^    (fedsketch .*\n)", text, re.MULTILINE))
    code = re.sub(r"<<'END'\n.*?^END\n", "\n", code, flags=re.DOTALL | re.MULTILINE)
    lines = re.sub(r"(?:^| )#.*", "", code, flags=re.MULTILINE).replace("\\\n", " ").replace(" : ", "\n")
    return [words_of(command) for command in _COMMAND.findall(lines)]


def check_whole(words):
    """A value in capitals or with a $ stands for any, and a --config file is not at hand."""
    flags = cli._flags(cli._parser(), words)
    if flags["command"] in cli._WITH_SETTINGS:
        flags.pop("config", None)
        cli._settings({name: x for name, x in flags.items() if not re.fullmatch(r"[A-Z_]+|\$.*", str(x))})


def check_mention(words, capsys):
    """A sentence may leave out arguments, but names only a real command and its flags."""
    command = words[:2] if words[0] == "init" and words[1:2] in (["site"], ["server"]) else words[:1]
    with pytest.raises(SystemExit):
        cli._parser().parse_args([*command, "--help"])
    known = re.findall(r"--[\w-]+", capsys.readouterr().out)
    assert {word for word in words if word.startswith("--")} <= set(known), words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_are_real(page, capsys):
    text = page.read_text()
    for words in whole_commands(text):
        check_whole(words)
    for mention in re.findall(r"`fedsketch\s+([a-z][^`]*)`", text):
        check_mention(mention.split(), capsys)
    for module in re.findall(r"python -m (experiments\.\w+)", text):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


@pytest.mark.parametrize(
    "line",
    [
        "fedsketch train",
        "fedsketch run --epsilon 3 \\\n  --epochs 2  # on a second line",
        "fedsketch run --bits 5 > log",
        "for s in 0 1; do fedsketch run --seed $s --colluders 2; done",
        "fedsketch predict run",
        "mpirun -n 1 python -m fedsketch.client --rounds 2 : -n 1 python -m fedsketch.client --round 2",
    ],
)
def test_a_wrong_command_is_found(line):
    with pytest.raises(FedsketchError):
        for words in whole_commands(f"```sh\n{line}\n```"):
            check_whole(words)


def test_a_wrong_mention_is_found(capsys):
    with pytest.raises(AssertionError):
        check_mention(["join", "--epsilon"], capsys)
