"""Starts commands as a terminal does, and leaves none of their processes behind."""

import contextlib
import os
import signal
import subprocess
import time

import psutil

PATIENCE = 400


def marked(folder):
    """Every process of the commands that were started in `folder`, even one that has detached."""
    return [
        p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("FEDSKETCH_TEST") == str(folder)
    ]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def start(command, folder, log, cwd=None, **env):
    with log.open("w") as output:
        return subprocess.Popen(
            list(map(str, command)),
            cwd=cwd or folder,
            env=os.environ | env | {"FEDSKETCH_TEST": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def wait_for(condition, process, log):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)


def run(command, folder, ctrl_c_when=None, **env):
    """The exit code and all the output."""
    log = folder / "log"
    process = start(command, folder, log, **env)
    try:
        if ctrl_c_when:
            wait_for(ctrl_c_when, process, log)
            os.killpg(process.pid, signal.SIGINT)
        code = process.wait(PATIENCE)
    finally:
        _, left = psutil.wait_procs(marked(folder), timeout=5)
        kill(left)
    assert not left
    return code, log.read_text()


def rounds_begun(out):
    journal = out / "journal"
    return len(journal.read_bytes().partition(b"\n")[2]) if journal.exists() else 0
