"""The round, as the server plays it. Each `yield from` waits for the clients, in one exchange or several.

    client:  sample units -> query -> clip each unit -> sum -> mechanism: local noise, upload
    server:  mechanism: aggregate, central noise -> method: second exchange, broadcast -> controllers
    both:    method: estimate -> optimizer

The client's half is `Worker.releases`, called by `Clients`. Everything after `aggregate` is post-processing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from fedsketch.errors import Diverged
from fedsketch.methods import Method, WorkerMethod, sparse
from fedsketch.methods.base import Tensors

if TYPE_CHECKING:
    from fedsketch.federation.controllers import Controller
    from fedsketch.federation.replica import Replica
    from fedsketch.privacy.mechanisms.base import Mechanism, Noised
    from fedsketch.privacy.mechanisms.exchange import Steps

_MOST_IN_A_STAGE = 1e15  # more than honest clients can send, and little enough that no statistic overflows


@dataclass
class Outcome:
    """Of one round. Bytes are for one client that takes part."""

    total: "Noised | None" = None
    update: bytes = b""  # the message that brings a client up to date
    figures: dict[str, float] = field(default_factory=dict)
    abandoned: str | None = None  # why
    upload: float = 0
    download: float = 0


def play_round(
    replica: "Replica",
    mechanism: "Mechanism",
    cohort: Sequence[int],
    state: Tensors,
    controllers: Sequence["Controller"],
) -> "Steps[Outcome]":
    """`state` is the method's, on the server."""
    round, spec, method = replica.round, replica.spec(), replica.method
    total = yield from mechanism.aggregate(spec, cohort)

    def mean_of(values: Tensor) -> Tensor:
        return (values / replica.units).to(replica.weights.dtype)

    def exact_mean(index: Tensor) -> "Steps[Tensor]":
        return mean_of((yield from mechanism.aggregate_answers(spec, total, len(cohort), index)))

    mean = {name: mean_of(values) for name, values in total.parts.items() if name != "count"}
    update = replica.update((yield from finish(method, mean, round, state, exact_mean)))
    encoded = update.encode()
    replica.apply(update)
    if not replica.weights.sum().isfinite():
        raise Diverged(f"training diverged in round {round + 1}")
    figures = {name: x for each in controllers for name, x in each.observe(total.parts, total.multiplier).items()}
    return Outcome(total, encoded, figures)


def play_stage(replica: "Replica", index: int, cohort: Sequence[int]) -> "Steps[Outcome]":
    """The same private sum, with a statistic for its query."""
    plan, statistic = replica.setup.plan.for_stage(index), replica.statistics[index]
    total = yield from plan.mechanism.aggregate(replica.spec_of_stage(index), cohort)
    values = total.parts["table"].clamp(-_MOST_IN_A_STAGE, _MOST_IN_A_STAGE)
    update = replica.result(index, statistic.finish(replica.model, values, total.multiplier))
    replica.apply(update)
    return Outcome(total, update.encode())


def finish(
    method: Method, mean: Tensors, round: int, state: Tensors, exact_mean: "Callable[[Tensor], Steps[Tensor]]"
) -> "Steps[Tensors]":
    """The method's broadcast, after a second exchange if it asks for one."""
    if isinstance(method, WorkerMethod) and (index := method.request(mean, round)) is not None:
        mean = mean | {"requested": index, "exact": (yield from exact_mean(sparse.narrow(index, method.size)))}
    return method.broadcast(mean, round, state)


def finish_at_once(
    method: Method, mean: Tensors, round: int, state: Tensors, exact_mean: Callable[[Tensor], Tensor]
) -> Tensors:
    """The same, where the clients are in this process and nobody has to wait for them."""

    def answered(index: Tensor) -> "Steps[Tensor]":
        yield from ()
        return exact_mean(index)

    try:
        next(finish(method, mean, round, state, answered))
    except StopIteration as end:
        return end.value
    raise AssertionError("only a mechanism yields an exchange")
