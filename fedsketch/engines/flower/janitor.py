"""Ends a simulation's processes and removes its home, even if the command that started it is killed.

As a script it waits until its standard input closes, which the system sees to however the command ends. It imports
nothing of fedsketch, so that it stays small.
"""

import contextlib
import shutil
import sys

import psutil

MARK = "FEDSKETCH_FLOWER_HOME"  # every process of a simulation inherits it, even those that detach


def _processes(home: str) -> set[psutil.Process]:
    """With their descendants, since a process that sets its title may overwrite its environment."""
    found = {p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(MARK) == home}
    for process in list(found):
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(process.children(recursive=True))
    return found


def clean_up(home: str) -> None:
    """The last pass is for processes that were started during the others."""
    left: list[psutil.Process] = []
    for stop in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
        ours = _processes(home).union(left)
        for process in ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                stop(process)
        _, left = psutil.wait_procs(ours, timeout=3)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.buffer.read()
    clean_up(sys.argv[1])
