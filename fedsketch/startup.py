"""Shortens the start and the end of a process that is ours. A program that imports fedsketch is left as it is.

Importing torch makes some 300,000 objects that live to the end. Python's collector would look through them again and
again for garbage, and once more at exit, which takes a third of the time.
"""

import atexit
import contextlib
import gc
import importlib
import threading
from collections.abc import Iterator

_is_ours = False
_needed_later: list[str] = []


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


def will_need(*modules: str) -> None:
    """Names modules that `waiting` may import ahead of their use."""
    _needed_later.extend(modules if _is_ours else ())


def _import_ahead() -> None:
    with importing(), contextlib.suppress(Exception):  # a failure shows where the module is used
        while _needed_later:
            importlib.import_module(_needed_later.pop())


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """For code that mostly waits for another process, and uses none of the modules that are imported meanwhile."""
    if not _needed_later:
        yield
        return
    thread = threading.Thread(target=_import_ahead)
    thread.start()
    try:
        yield
    finally:
        thread.join()
