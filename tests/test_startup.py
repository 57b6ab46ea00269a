"""What the command loads before its first round. How long that takes is for experiments/start_up.py."""

import gc
import json
import subprocess
import sys

from fedsketch import cli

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
