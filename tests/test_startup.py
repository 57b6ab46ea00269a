"""What the command loads before its first round. How long that takes is for experiments/start_up.py."""

import gc
import importlib
import json
import subprocess
import sys

import pytest

from fedsketch import cli, startup

PROGRAM = """
import gc, json, sys
from fedsketch import cli
from fedsketch.privacy import pld
code = cli.main()
print(json.dumps([code, gc.isenabled(), gc.get_freeze_count(), pld._accountant is not None, list(sys.modules)]))
"""


def test_a_first_round_needs_no_slow_library_that_it_can_do_without(tmp_path):
    flags = ["run", "--task", "digits", "--stop-after", "1", "--device", "cpu", "--out", str(tmp_path / "run")]
    done = subprocess.run([sys.executable, "-c", PROGRAM, *flags], capture_output=True, text=True, check=True)
    code, collects, frozen, has_accountant, modules = json.loads(done.stdout)
    assert code == 0 and collects and frozen and "Stopped after round 1" in done.stderr
    slow = {"sympy", "torch._dynamo", "sklearn", "jinja2", "pyarrow", "flwr", "transformers"}
    assert not set(modules) & (slow | ({"dp_accounting", "scipy.special"} if has_accountant else set()))


def test_a_program_that_calls_the_command_keeps_its_collector_as_it_is(tmp_path):
    before = gc.get_freeze_count()
    assert cli.main(["ledger", str(tmp_path / "ledger"), "--epsilon", "1"]) == 0
    assert gc.isenabled() and gc.get_freeze_count() <= before


def test_modules_are_imported_during_a_wait_and_a_broken_one_is_left_to_its_user(tmp_path, monkeypatch):
    (tmp_path / "ahead_whole.py").write_text("VALUE = 1")
    (tmp_path / "ahead_broken.py").write_text("raise OSError('no library')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(startup, "_needed_later", ["ahead_broken", "ahead_whole"])
    with startup.waiting():
        pass
    assert sys.modules.pop("ahead_whole").VALUE == 1
    with pytest.raises(OSError, match="no library"):
        importlib.import_module("ahead_broken")
