"""Numba's `njit` with a cache on disk, and a shorter way to load from it."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

_LATEST_KNOWN = (0, 68)  # a later Numba loads in its own way, until `_Cache` has been tried on it


class _Cache(FunctionCache):
    """Numba prepares its whole compiler before it loads a function, which takes a quarter as long as importing torch.

    Compiled code needs only the runtime. The compiler still prepares itself when it has to run.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """For a loop that releases the GIL, and divides by zero as NumPy does."""

    def decorate(function: Callable[..., Any]) -> Any:
        loop = numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
        if numba.version_info.short <= _LATEST_KNOWN and hasattr(loop, "_cache"):
            loop._cache = _Cache(function)
        return loop

    return decorate
