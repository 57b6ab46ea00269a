"""A client's work in a round: its query, and then its noise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from fedsketch.clipping.generators import own_generators
from fedsketch.federation.replica import Replica
from fedsketch.kernels.reference import wide
from fedsketch.privacy.draws import seed_generator
from fedsketch.privacy.secure_sum.signed import Keyring
from fedsketch.privacy.stages import HELD_OUT
from fedsketch.queries import statistics
from fedsketch.queries.base import Query, Step


@dataclass(frozen=True)
class Operator:
    """What a node's own operator has chosen, and no server can change."""

    ledger: Path | None = None
    runs_the_server: bool = False  # as in a simulation, where the server's settings are the operator's own
    microbatch: int | None = None
    is_the_server: bool = False  # no message leaves the process, so a ledger's errors can be shown as they are
    keyring: Keyring | None = None  # for the signed secure sum; a simulation has none
    server: str = ""  # its name, if it is authenticated. The ledger then also binds a process that starts again


class Worker:
    def __init__(self, replica: Replica, query: Query) -> None:
        self._replica, self.query, self._mechanism = replica, query, replica.setup.plan.mechanism
        self._generators = own_generators(replica.model)
        self.before_noise: Callable[[Tensor], None] = lambda values: None  # for the audit

    def releases(self, clients: Sequence[int], members: int) -> Iterator[Tensor]:
        """What each client gives the mechanism in the replica's round, in a cohort of `members`."""
        return self._step(clients, self._replica.round, members)

    def releases_of_stage(self, index: int, clients: Sequence[int], members: int) -> Iterator[Tensor]:
        replica, plan = self._replica, self._replica.setup.plan
        mechanism, held_out = plan.for_stage(index).mechanism, plan.stages[index].when == HELD_OUT
        sums = statistics.bounded_sums(replica.statistics[index], replica.model, self.query.data, clients, held_out)
        for client, bounded in zip(clients, sums, strict=True):
            self.before_noise(bounded.values)
            yield mechanism.add_local_noise(bounded, client, -1 - index, members)

    def _step(self, clients: Sequence[int], number: int, members: int) -> Iterator[Tensor]:
        replica, method = self._replica, self._replica.method
        for place, generator in enumerate(self._generators):  # the query sees to the global ones
            seed_generator(generator, replica.setup.plan.source("own draws", place, number, *clients).key())
        step = Step(replica.round, number, method.folding, int(method.hash_seed(replica.round)), replica.clip_scale)
        for client, bounded in zip(clients, self.query.bounded_sums(clients, step), strict=True):
            self.before_noise(bounded.values)
            yield self._mechanism.add_local_noise(bounded, client, number, members)


class SteppingWorker(Worker):
    """Takes several steps in a round, each with its own noise, and moves by its noisy sketches between them.

    With `proximal`, each step also pulls the weights back towards the round's first ones (FedProx; Li et al. 2020).
    """

    def __init__(self, replica: Replica, query: Query, proximal: float) -> None:
        super().__init__(replica, query)
        self._proximal = proximal

    def releases(self, clients: Sequence[int], members: int) -> Iterator[Tensor]:
        return (self._move(client, members) for client in clients)

    def _move(self, client: int, members: int) -> Tensor:
        """The sketch of the client's whole move, in units of its step."""
        replica, setup, steps = self._replica, self._replica.setup, self._replica.setup.plan.local_steps
        lr, first, total = setup.learning_rate(replica.round), replica.weights.clone(), None
        try:
            for number in range(replica.round * steps, (replica.round + 1) * steps):
                if total is not None:
                    move = replica.method.unsketch(total, replica.round)
                    replica.set_weights(first.sub(move, alpha=lr * setup.plan.clients / replica.units))
                sketch = next(self._step([client], number, members)).to(wide(first[:0]).dtype)
                total = sketch if total is None else sketch.add(total, alpha=1 - lr * self._proximal)
        finally:
            replica.set_weights(first)
        assert total is not None
        return total
