"""The bytes of a run for a client that takes part, from messages of the real form with made-up values."""

from collections import Counter
from dataclasses import dataclass

import torch

from fedsketch.errors import FedsketchError
from fedsketch.federation import uploads
from fedsketch.federation.replica import Replica
from fedsketch.federation.server import Server
from fedsketch.federation.wire import Kind, Message
from fedsketch.methods import sparse
from fedsketch.methods.base import Tensors
from fedsketch.privacy.secure_sum import messages, packing, require_sound, sharing
from fedsketch.privacy.secure_sum.keys import KEY
from fedsketch.sketch.quantising import quantise

_SIZED_BY_DATA = ("local-topk", "pkk")


@dataclass(frozen=True)
class Traffic:
    """Means over the rounds, if nobody drops out."""

    upload: float
    download: float
    rounds: int  # that are played: a cohort that is too small for a secure sum is passed over
    exact: bool  # else upper bounds


def _size(tensors: Tensors) -> int:
    return len(Message(Kind.UPDATE, 0, tensors).encode())


def _secure_sum(replica: Replica, members: int) -> tuple[int, int]:
    setup = replica.setup
    cells, sealed = replica.cells_sent, (members - 1) * messages.SEALED
    packed = packing.packed_size(cells, setup.grid(members).bits)
    replies = (messages.PUBLIC_KEYS + KEY, sealed, packed, members * sharing.SEED)
    requests = [messages.bitmap_size(members) + body for body in (members * messages.PUBLIC_KEYS, sealed, 0)]

    def framed(phase: int, payload: int) -> int:
        return _size(messages.write(messages.Phase(phase), bytes(payload)))

    return sum(framed(*x) for x in enumerate(replies)), sum(framed(*x) for x in enumerate(requests, 1))


def _cohort_sizes(replica: Replica) -> Counter[int]:
    """Of the rounds that have a secure sum."""
    plan = replica.setup.plan
    if not plan.has_cohorts:
        return Counter({plan.clients: plan.rounds})
    sizes = Counter(len(plan.cohort(round)) for round in range(plan.rounds))
    for members in list(sizes):
        try:
            require_sound(members, plan.min_clients(members), plan.colluders)
        except FedsketchError:
            del sizes[members]
    return sizes


def _after_the_uploads(replica: Replica) -> tuple[int, int]:
    """The second exchange, if there is one, and the update."""
    setup, method = replica.setup, replica.method
    table = torch.randn(method.cells, generator=torch.Generator().manual_seed(0)).to(replica.weights)
    sent = uploads.upload(replica, table, 0, {})
    means = [{name: x.to(table.dtype) for name, x in uploads.summand(replica, sent).items()}]
    if "index" in sent:  # the most coordinates that the clients can name, and the most that travel as pairs
        named, places = setup.members * len(sent["index"]), torch.arange(method.size, device=table.device)
        means += [
            means[0] | {"sparse": (places < min(named, most)).to(table)} for most in (named, (method.size - 1) // 2)
        ]
    sizes = []
    for mean in means:
        up = down = 0
        if (index := method.request(mean, 0)) is not None:
            exact = {"exact": table.new_ones(len(index))}
            up, down = _size(quantise(exact, setup.bits)), _size({"index": sparse.narrow(index, method.size)})
            mean.update(exact, requested=index)
        update = _size(quantise(method.broadcast(mean, 0, {}), setup.settings.bits or 32) | replica.steered())
        sizes.append((up, down + (replica.weights.nbytes if setup.plan.has_cohorts else update)))
    return max(up for up, _ in sizes), max(down for _, down in sizes)


def traffic(server: Server) -> Traffic:
    """At the replica's present compression."""
    replica, plan = server.replica, server.setup.plan
    up, down = _after_the_uploads(replica)
    down += _size({"course": torch.zeros(1 + len(replica.fingerprint()), dtype=torch.float64), **replica.steered()})
    exact = replica.settings.method not in _SIZED_BY_DATA
    if plan.noise != "shared":
        return Traffic(up + len(server.example_upload().encode()), down, plan.rounds, exact)
    sizes = _cohort_sizes(replica)
    each = [[rounds * size for size in _secure_sum(replica, members)] for members, rounds in sizes.items()]
    more_up, more_down = (sum(way) / sizes.total() for way in zip(*each, strict=True))
    return Traffic(up + more_up, down + more_down, sizes.total(), exact)
