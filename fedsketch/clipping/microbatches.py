"""Cuts a batch into passes, and makes them smaller when one runs out of memory, as on a GPU that others use too."""

import gc
import math
from collections.abc import Callable
from dataclasses import replace

from fedsketch.clipping.passes import Pass, Receive
from fedsketch.kernels.device_faults import is_out_of_memory

Use = Callable[[Pass], None]


class Microbatches:
    def __init__(self) -> None:
        self._most = math.inf  # rows in a pass, since one failed

    def run(self, size: int, most: int, attempt: Callable[[slice, Use], None], use: Use) -> None:
        """Calls `attempt(rows, use)` on even runs of at most `most` rows, in order.

        `use` changes nothing until its first backward pass is over, and only until then are the rows tried again.
        Later, a part of them may be in the sum already, and would count twice.
        """
        done = 0
        while done < size:
            passes = math.ceil((size - done) / min(most, self._most))
            for end in [done + i * (size - done) // passes for i in range(1, passes + 1)]:
                if not _fits(slice(done, end), attempt, use):
                    self._most = (end - done) // 2
                    gc.collect()  # the failed pass's graph may refer to itself
                    break
                done = end


def _fits(rows: slice, attempt: Callable[[slice, Use], None], use: Use) -> bool:
    may_retry = rows.stop - rows.start > 1

    def watched(examples: Pass) -> None:
        def backward(receive: Receive, again: bool) -> None:
            nonlocal may_retry
            examples.backward(receive, again)
            may_retry = False

        use(replace(examples, backward=backward))

    try:
        attempt(rows, watched)
    except Exception as error:
        if not (may_retry and is_out_of_memory(error)):
            raise
        return False
    return True
