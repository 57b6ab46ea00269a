"""The calls into dp_accounting's privacy loss distributions.

That library takes about as long to import as half of torch. So the command starts this file as a program, which imports
it on another core meanwhile, and then answers `epsilon` through a pipe. It is the same code either way, and this
process runs it if the other fails. The file imports nothing of fedsketch.
"""

import atexit
import contextlib
import functools
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

Releases = tuple[float, float, int]  # a Gaussian mechanism's noise multiplier, its sample rate, and how often it runs


@functools.lru_cache(maxsize=4)
def _one_round(multiplier: float, rate: float, interval: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    return privacy_loss_distribution.from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=interval, pessimistic_estimate=True
    )


def _computed(sampled: Sequence[Any], unsampled: float | None, interval: float, delta: float) -> float:
    import numpy as np

    multiplier, rate, rounds = sampled
    try:
        with np.errstate(over="ignore", divide="ignore"):
            composed = _one_round(multiplier, rate, interval).self_compose(rounds)
            if unsampled is not None:
                composed = composed.compose(_one_round(unsampled, 1, interval))
            return float(composed.get_epsilon_for_delta(delta))
    except OverflowError:
        return math.inf


class _Accountant:
    """The other process. JSON carries each float exactly, and a reply repeats its question."""

    def __init__(self) -> None:
        self._owner, self._lock, pipe = os.getpid(), threading.Lock(), subprocess.PIPE
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],  # with -P, no module comes from the working folder or from this one
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            text=True,
            start_new_session=True,  # so Ctrl-C does not reach it. It ends when its pipe closes
        )

    def ask(self, question: list[Any]) -> float | None:
        """None if there is no answer to this very question."""
        process = self._process
        assert process.stdin and process.stdout
        if os.getpid() == self._owner:
            with self._lock, contextlib.suppress(OSError, ValueError, TypeError):
                print(json.dumps(question), file=process.stdin, flush=True)
                asked, answer = json.loads(process.stdout.readline())
                if asked == question:
                    return float(answer)
            self.stop()
        return None

    def stop(self) -> None:
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError), self._process as process:
                process.kill()


_accountant: _Accountant | None = None


def start_accountant() -> None:
    """Only where a second core can run it."""
    global _accountant
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if _accountant is None and cores > 1:
        with contextlib.suppress(OSError):
            _accountant = _Accountant()
            atexit.register(_accountant.stop)


def epsilon(sampled: Releases, unsampled: float | None, interval: float, delta: float) -> float:
    """An upper bound on a grid of `interval`, for `sampled` and one more release with multiplier `unsampled`."""
    answer = _accountant.ask([list(sampled), unsampled, interval, delta]) if _accountant else None
    return _computed(sampled, unsampled, interval, delta) if answer is None else answer


def _serve() -> None:
    import gc

    gc.disable()
    _computed((1, 1, 1), None, 0.1, 0.1)  # loads all that an answer needs
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        question = json.loads(line)
        print(json.dumps([question, _computed(*question)]), flush=True)


if __name__ == "__main__":
    _serve()
