"""A consortium whose parties each have a network namespace, with a delay on every packet. It needs root.

Packets pass between TUN devices through this process, so nothing leads out, and the kernel needs no netem.
"""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from experiments.common import Row
from experiments.sites.consortium import Consortium

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001  # from linux/if_tun.h
_NETWORK = "10.78.0"  # party n has the address n + 1, and the server is party 0


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


def _route(devices: list[int], delay: float, stop: threading.Event) -> None:
    waiting = deque[tuple[float, bytes]]()
    while not stop.is_set():
        pause = max(0, waiting[0][0] - time.monotonic()) if waiting else 0.1
        for device in select.select(devices, [], [], pause)[0]:
            waiting.append((time.monotonic() + delay, os.read(device, 2**16)))
        while waiting and waiting[0][0] <= time.monotonic():
            packet = waiting.popleft()[1]
            if packet[0] >> 4 == 4 and 1 <= packet[19] <= len(devices):  # IPv4, and its destination's last byte
                os.write(devices[packet[19] - 1], packet)


@contextlib.contextmanager
def namespaces(parties: int, delay: float) -> Iterator[list[str]]:
    spaces, devices = [f"fs{os.getpid()}-{number}" for number in range(parties)], list[int]()
    with contextlib.ExitStack() as stack:
        for number, space in enumerate(spaces):
            _ip(f"netns add {space}")
            stack.callback(_ip, f"netns delete {space}")
            devices.append(os.open("/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, devices[-1])
            fcntl.ioctl(devices[-1], _TUNSETIFF, struct.pack("16sH", space.encode(), _TUN_WITHOUT_HEADER))
            _ip(f"link set {space} netns {space}")
            _ip(f"-n {space} address add {_NETWORK}.{number + 1}/24 dev {space}")
            _ip(f"-n {space} link set {space} up")
        stop = threading.Event()
        router = threading.Thread(target=_route, args=(devices, delay, stop))
        router.start()
        stack.callback(router.join)
        stack.callback(stop.set)
        yield spaces


def measure(folder: Path, tables: Sequence[Path], job: Sequence[str], delay: float) -> Row:
    """Every command starts a new Python. The last site starts once the others are connected."""
    group = Consortium(folder, tables, host=f"{_NETWORK}.1")
    with namespaces(1 + len(tables), delay) as spaces, contextlib.ExitStack() as stack:

        def start(space: str, name: str, *words: object) -> subprocess.Popen[bytes]:
            command = ["ip", "netns", "exec", space, sys.executable, "-m", "fedsketch", *map(str, words)]
            log = stack.enter_context((folder / f"{name}.out").open("ab"))
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        processes = [start(spaces[0], "hub", "serve", folder / "hub", *job, "--out", folder / "run")]
        for number, (space, name) in enumerate(zip(spaces[1:], group.names, strict=True)):
            if name == group.names[-1]:
                group.wait_for(lambda: group.output("hub").count(" is connected") == number)  # noqa: B023
            began = time.monotonic()
            processes.append(start(space, name, "join", folder / name, group.roster, "--accept"))
        if any(process.wait() for process in processes):
            raise RuntimeError(group.output("hub"))
        seconds = time.monotonic() - began
        predictions = [
            start(space, name, "predict", group.copy_at(name), table, "--out", folder / f"{name}.csv").wait() == 0
            for space, name, table in zip(spaces[1:], group.names, tables, strict=True)
        ]
    summary = group.summary()
    return {
        "seconds from the last site's start": seconds,
        "sites that predict": sum(predictions),
        **{name: summary[name] for name in ("epsilon", "epsilon_against_cheating_server", "metrics")},
    }
