"""The largest norms that an honest client's messages can plausibly have, from public numbers alone.

The server projects a longer message onto the ball of that radius. Before the server's noise this keeps the
sensitivity: the ball is fixed, and a projection onto it widens no distance. Dropping the message would not.

A dithered table is projected only after its dither is subtracted. It is then the table plus an error whose
distribution does not depend on the table, and for each value of that error neighbours still differ by at most the
clip norm. The round is a mixture of Gaussian mechanisms, each as private as the one that is accounted.
"""

import math

from fedsketch.federation import uploads
from fedsketch.federation.replica import Replica
from fedsketch.federation.setup import Setup
from fedsketch.methods.base import Tensors

_MISCOUNT = 1.5  # how many times the declared number of examples there may really be
_TAIL = 7.0  # deviations, which are exceeded with a chance below 1e-10
_FLOAT_MARGIN = 1.01


def _most_units(setup: Setup) -> float:
    """In one client's step. One client may hold all the examples."""
    if setup.plan.unit == "client":
        return 1
    mean = _MISCOUNT * setup.expected
    return mean + _TAIL * math.sqrt(mean) + 2 * _TAIL


def _released(setup: Setup, bound: float, cells: int) -> float:
    """The norm of a client's sum over a round, with its own noise, if each unit adds at most `bound`."""
    plan = setup.plan
    assert plan.clip_norm is not None
    deviation = plan.own_multiplier(setup.members) * plan.clip_norm * math.sqrt(plan.local_steps)
    return _FLOAT_MARGIN * (plan.local_steps * _most_units(setup) * bound + deviation * (math.sqrt(cells) + _TAIL))


def _rounded(setup: Setup, cells: int, norm: float) -> float:
    """The most that a vector of this norm can measure once it has travelled in the run's bits."""
    if dither := uploads.dither_for(setup, cells):
        return norm + dither.step / 2 * math.sqrt(cells)
    # Each of a block's 256 values errs by half a step of the block's largest, and none more than doubles.
    return norm * min(2, 1 + 8 / (2 ** (setup.bits - 1) - 1))


def _remembered(replica: Replica) -> float:
    """How many tables a worker's error may hold by now: at worst, nothing has ever been cleared from it."""
    momentum, rounds = replica.method.options.momentum, replica.round + 1
    return rounds * min(rounds, 1 / (1 - momentum))


def norm_limits(replica: Replica, summand: Tensors) -> dict[str, float]:
    """A limit for each part of this round's uploads or answers, given one of them. Empty if nothing is clipped."""
    setup, plan, method = replica.setup, replica.setup.plan, replica.method
    if plan.clip_norm is None:
        return {}
    values = _rounded(setup, method.cells, _released(setup, plan.table_bound, method.cells))
    if method.traits.remembers:
        values *= _remembered(replica)
    limits = {name: values for name in summand if name != "signs"}  # signs have one size
    if "count" in summand:
        limits["count"] = _released(setup, plan.count_share * plan.clip_norm, 1)
    if method.traits.remembers and "table" in summand:  # each row of a sketch has about the norm of the error
        rows, columns = summand["table"].shape
        limits["table"] *= 2 * math.sqrt(rows) + _TAIL / math.sqrt(columns)
    return limits
