"""Shortens the start and the end of a process that is ours. A program that imports fedsketch is left as it is.

Importing torch makes some 300,000 objects that live to the end. Python's collector would look through them again and
again for garbage, and once more at exit, which takes a third of the time.
"""

import atexit
import contextlib
import gc
from collections.abc import Iterator

_is_ours = False


def claim_process() -> None:
    """For an entry point."""
    global _is_ours
    _is_ours = True
    atexit.register(gc.freeze)


def is_ours() -> bool:
    return _is_ours


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The collector rests meanwhile, and never looks at what has been made so far. So this is for imports alone."""
    if not (_is_ours and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
