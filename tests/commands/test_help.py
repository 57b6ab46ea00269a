"""`--help` sorts the commands and the settings under topics."""

import re
import subprocess
import sys

import pytest

from fedsketch.cli import main
from fedsketch.settings import Settings, flag_name


def help_of(capsys, *words):
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    return capsys.readouterr().out


def topics_in(text):
    """For each heading, the first word of each of its entries."""
    sections = re.findall(r"^(\w[^\n]*):\n(.*?)(?:\n\n|\Z)", text, re.MULTILINE | re.DOTALL)
    return {title: re.findall(r"^  ([\w-]+)", body, re.MULTILINE) for title, body in sections}


@pytest.mark.parametrize("command", ["run", "describe", "plan", "audit", "serve"])
def test_every_setting_stands_under_one_topic_after_a_short_usage(command, capsys):
    text = help_of(capsys, command)
    topics = topics_in(text)
    own = topics.pop("options") + topics.pop("positional arguments", [])
    assert [flag for flags in topics.values() for flag in flags] == [f"--{flag_name(x)}" for x in Settings.model_fields]
    assert "--epsilon" in topics["privacy"] and "--bits" in topics["compression"] and "--config" in own
    assert max(map(len, topics.values())) <= 20
    usage = text.partition("\n\n")[0]
    assert usage.startswith(f"usage: fedsketch {command} ") and usage.count("\n") < 3


def test_every_command_stands_under_one_topic(capsys):
    topics = topics_in(help_of(capsys))
    del topics["options"]
    assert main(["no-such-command"]) == 2
    accepted = re.findall(r"\w+", capsys.readouterr().err.partition("choose from")[2])
    assert [name for names in topics.values() for name in names] == accepted
    assert "join" in topics["train between organisations"]


def test_the_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fedsketch", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pydantic" in done.stderr and "torch" not in done.stderr
