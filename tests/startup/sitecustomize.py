"""Runs first in every Python process that a test starts.

Such a process spends a quarter of its time looking for garbage among the libraries that it imports, and once more when
it ends. So it looks less often, and not at the end.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
