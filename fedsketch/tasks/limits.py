"""How much data one process takes in. More is refused before it is read."""

import contextlib
from pathlib import Path

import psutil

from fedsketch.errors import FedsketchError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def most_bytes() -> int:
    """A third of the memory of this machine or container, since reading may take three times its result."""
    sizes = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(file).read_text()))
    return min(sizes) // 3


def require_room(size: int, what: str, advice: str) -> None:
    """Refuses `what` if its tensors, of `size` bytes, are too large."""
    if size > (most := most_bytes()):
        raise FedsketchError(
            f"{what} would take {size / 1e9:.3g} GB, and the limit is {most / 1e9:.3g} GB, "
            f"a third of this machine's memory: {advice}"
        )
