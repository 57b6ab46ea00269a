"""The bytes of a run for a client that takes part, from messages of the real form with made-up values."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.federation.replica import Replica
from fedsketch.federation.round import finish_at_once
from fedsketch.federation.server import Server
from fedsketch.federation.wire import size_of
from fedsketch.methods.base import Tensors
from fedsketch.sketch.quantising import quantise


@dataclass(frozen=True)
class Traffic:
    """Means over the rounds, if nobody drops out."""

    upload: float
    download: float
    rounds: int  # that are played: a cohort that is too small for a secure sum is passed over
    exact: bool  # else the sizes depend on the data, and these are the largest that were found


def _played(replica: Replica) -> tuple[Sequence[int], Counter[int]]:
    """The rounds that are played, and how many have each size of cohort, where that size shows in a message."""
    plan, rounds, sizes = replica.setup.plan, list[int](), Counter[int]()
    if not (plan.cohorts.partial and plan.mechanism.counts_colluders):
        return range(plan.rounds), Counter({replica.setup.members: plan.rounds})
    for round in range(plan.rounds):
        with contextlib.suppress(FedsketchError):
            plan.mechanism.require_cohort(members := len(plan.cohorts.members(round)))
            rounds.append(round)
            sizes[members] += 1
    return rounds, sizes


def _made_up_means(replica: Replica) -> Iterator[Tensors]:
    """Of a random sketch, of none, and for sparse uploads of the most coordinates that can travel either way."""
    spec, size = replica.spec(), replica.method.size
    sketch = torch.randn(spec.cells, generator=torch.Generator().manual_seed(0)).to(replica.weights)
    sent = spec.after_noise.encode(sketch, None) if spec.after_noise else {"table": sketch}
    mean = {name: x.to(sketch) for name, x in (spec.after_noise.decode(sent) if spec.after_noise else sent).items()}
    yield mean
    yield {name: torch.zeros_like(x) for name, x in mean.items()}
    if "index" in sent and "sparse" in mean:
        named, places = spec.members * len(sent["index"]), torch.arange(size, device=sketch.device)
        yield from (mean | {"sparse": (places < min(named, most)).to(sketch)} for most in (named, (size - 1) // 2))


def _after_the_uploads(server: Server, mean: Tensors, rounds: Sequence[int]) -> tuple[float, float]:
    """The second exchange, if there is one, and the update."""
    replica, up, down = server.replica, 0, 0

    def exact_mean(index: Tensor) -> Tensor:
        nonlocal up, down
        exact = replica.weights.new_ones(len(index))
        up, down = size_of(quantise({"exact": exact}, replica.setup.upload_bits)), size_of({"index": index})
        return exact

    update = replica.update(finish_at_once(replica.method, mean, 0, {}, exact_mean))
    return up, down + server.catch_up.mean_download(rounds, size_of(update.tensors))


def traffic(server: Server) -> Traffic:
    """At the server's present compression."""
    replica = server.replica
    if not replica.setup.plan.rounds:
        return Traffic(0, 0, 0, True)
    (played, sizes), mechanism = _played(replica), replica.setup.plan.mechanism
    endings = {_after_the_uploads(server, mean, played) for mean in _made_up_means(replica)}
    up, down = (max(way) for way in zip(*endings, strict=True))
    each = [
        [rounds * sum(map(size_of, way)) for way in mechanism.message_forms(replica.spec(), members)]
        for members, rounds in sizes.items()
    ]
    more_up, more_down = (sum(way) / sizes.total() for way in zip(*each, strict=True))
    return Traffic(up + more_up, down + more_down + size_of(replica.ask().tensors), sizes.total(), len(endings) == 1)
