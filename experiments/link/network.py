"""A star of network namespaces: a server, and a link of limited rate to each client. Nothing leads out of it."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator

# Without these, ranks on one machine would talk through shared memory.
TCP_ONLY = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "wire"}
_FRAME = 1600  # bytes: the bucket must hold one


class Refused(Exception):
    """The system does not allow namespaces or rate limits."""


def _run(command: str) -> str:
    try:
        return subprocess.run(command.split(), capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise Refused(f"{command.split()[0]} is not installed") from None
    except subprocess.CalledProcessError as error:
        raise Refused(f"`{command}` says: {error.stderr.strip()}") from None


class Star:
    def __init__(self, clients: int) -> None:
        self.spaces = [f"fedsketch-{os.getpid()}-{rank}" for rank in range(clients + 1)]  # by rank

    def connect(self) -> None:
        server = self.spaces[0]
        _run(f"ip -n {server} link add name wire type bridge")
        for rank, space in enumerate(self.spaces):
            if rank:
                _run(f"ip -n {server} link add name port{rank} type veth peer name wire netns {space}")
                _run(f"ip -n {server} link set port{rank} master wire up")
            _run(f"ip -n {space} address add 10.77.{rank // 250}.{rank % 250 + 1}/16 dev wire")
            for device in ("lo", "wire"):
                _run(f"ip -n {space} link set {device} up")

    def limit(self, mbit: float) -> None:
        """Each link, in each direction. The bucket holds 0.1 ms, so that small messages feel the limit too."""
        bucket = f"root tbf rate {mbit:g}mbit burst {max(_FRAME, round(12.5 * mbit))} limit 4mb"
        for rank, space in enumerate(self.spaces[1:], 1):
            _run(f"tc -n {self.spaces[0]} qdisc replace dev port{rank} {bucket}")
            _run(f"tc -n {space} qdisc replace dev wire {bucket}")

    def carried(self) -> tuple[float, float]:
        """Bytes so far on the mean link: up and down."""
        ports = [link["stats64"] for link in json.loads(_run(f"ip -n {self.spaces[0]} -j -s link show master wire"))]
        up, down = (sum(port[way]["bytes"] for port in ports) / len(ports) for way in ("rx", "tx"))
        return up, down

    def inside(self, rank: int) -> list[str]:
        """What goes before a command."""
        return ["ip", "netns", "exec", self.spaces[rank]]


@contextlib.contextmanager
def star(clients: int) -> Iterator[Star]:
    """The devices go with their namespaces."""
    network = Star(clients)
    with contextlib.ExitStack() as stack:
        for space in network.spaces:
            _run(f"ip netns add {space}")
            stack.callback(_run, f"ip netns delete {space}")
        network.connect()
        network.limit(1000)
        yield network
