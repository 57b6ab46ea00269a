"""The command, as a user runs it."""

import contextlib
import io
from typing import NamedTuple

from tests.release import adapter


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str


def flags(settings):
    words = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        words += [f"--{name}" if value else f"--no-{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]
    return words


def attempt(*words, **settings):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = adapter.command([*map(str, words), *flags(settings)])
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, output.getvalue(), errors.getvalue())


def output_of(*words, **settings):
    """Of a command that must succeed."""
    outcome = attempt(*words, **settings)
    assert outcome.status == 0, outcome.errors
    return outcome.output
