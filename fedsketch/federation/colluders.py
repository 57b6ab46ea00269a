"""Keeps the server's account of shared noise true to the nodes that really draw it."""

import logging
import math
from dataclasses import replace

from fedsketch.errors import FedsketchError
from fedsketch.federation.server import Server
from fedsketch.privacy.mechanisms.shared import SharedNoise

_LOG = logging.getLogger(__name__)


def count_colluders(server: Server, count: int, real: bool | None) -> None:
    """Real nodes size their shares of the noise for colluding nodes, and the server's setup follows them.

    Where that was not so from the first round on, the reported epsilon rises instead. `count` is the number of nodes,
    and `real` is None if they do not say whether they are.
    """
    before, mechanism, run = server.setup.plan, server.setup.plan.mechanism, server.run
    if not isinstance(mechanism, SharedNoise):
        return
    several = count if count > 1 else None
    nodes, unsized = several if real else None, real is None or (real and not before.counts_nodes)
    earlier = None if real is False else run.simulated_on
    exposed_to = max(run.exposed_to, earlier, several if unsized else None, key=mechanism.shortfall)
    simulated_on = max(run.simulated_on, several if real is False else None, key=mechanism.shortfall)
    server.run = replace(run, exposed_to=exposed_to, simulated_on=simulated_on)
    if (nodes, exposed_to) == (before.nodes, before.exposed_to):
        return
    setup = server.setup.among(nodes, exposed_to)
    if (epsilon := setup.plan.epsilon()) == math.inf:
        raise FedsketchError(
            f"this run's noise was sized for colluding clients, and gives no guarantee against one of {count} "
            "nodes: give each client a node of its own, or start a new run"
        )
    server.adopt(setup)
    if exposed_to:
        _LOG.warning("this run's noise was sized for colluding clients: against nodes, epsilon is %.3g", epsilon)
    elif (factor := mechanism.shortfall(nodes)) > 1:
        _LOG.warning(
            "each of the %d nodes knows its clients' shares of the noise, so the shares are up to %.2f times "
            "as large; more nodes or a higher quorum need less",
            count,
            factor,
        )
