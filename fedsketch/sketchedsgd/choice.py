"""From sketchedsgd's arguments to one of fedsketch's methods and its options."""

import dataclasses
import operator
from typing import Any

from fedsketch.errors import FedsketchError
from fedsketch.methods.base import Options
from fedsketch.methods.error_feedback import ErrorFeedback
from fedsketch.methods.local_top_k import LocalTopK
from fedsketch.methods.pkk import Pkk
from fedsketch.methods.random_k import RandomK
from fedsketch.methods.signum import Signum
from fedsketch.methods.sketched_sgd import SketchedSGD as Sketched
from fedsketch.methods.true_top_k import TrueTopK
from fedsketch.sketchedsgd.optimizer import SketchedSGD

NAMES: dict[str, type[ErrorFeedback]] = {
    "sketch": Sketched,
    "trueTopk": TrueTopK,
    "localTopk": LocalTopK,
    "randomK": RandomK,
    "signum": Signum,
    "Pkk": Pkk,
}


def count(name: str, value: Any, least: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise FedsketchError(f"{name} must be a whole number of at least {least}, not {value!r}")


def method_name(method: str, **switches: bool) -> str:
    """`switches` are the older way to choose, by the method that each stands for."""
    if method not in NAMES:
        raise FedsketchError(f"method must be one of {', '.join(NAMES)}, not {method!r}")
    chosen = ({method} - {"sketch"}) | {name for name, on in switches.items() if on}
    if len(chosen) > 1:
        raise FedsketchError(f"choose one method, not {' and '.join(sorted(chosen))}")
    return chosen.pop() if chosen else method


def choose(method: str, opt: SketchedSGD, options: Options, size: int) -> tuple[type[ErrorFeedback], Options]:
    """Completes `options` from the optimizer. `size` parameters are compressed."""
    p1, p2 = count("p1", opt.p1 or 0, 0), count("p2", opt.p2 or 0, 0)
    if p2 and method in ("trueTopk", "randomK", "signum"):
        raise FedsketchError(f"method {method} has no second exchange: use p2=0")
    if not p2 and method == "Pkk":
        raise FedsketchError("method Pkk needs p2 of at least 1")
    if opt.doAccumulateError and method == "signum":
        raise FedsketchError("method signum has no error feedback: use accumulateError=False")
    k = None if method == "signum" else count("k", opt.k, 1)
    options = dataclasses.replace(
        options, top_k=k, candidates=p2, truncate=p1, error_feedback=opt.doAccumulateError, momentum=opt.momentum
    )
    if method == "localTopk" and p2 and k and k <= size:  # Pkk with its sizes swapped: k go up, and p2 k are kept
        kept = min(p2 * k, size)
        return Pkk, dataclasses.replace(options, top_k=kept, candidates=k / kept)
    return NAMES[method], options
