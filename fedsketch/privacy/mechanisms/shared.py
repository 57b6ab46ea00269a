"""Each client adds a share of the noise, and a secure sum shows the server only the total (docs/secure-sum.md)."""

import hashlib
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from fedsketch.errors import Abandoned, FedsketchError
from fedsketch.privacy import secure_sum
from fedsketch.privacy.cohorts import held_by_colluders
from fedsketch.privacy.mechanisms.base import Bounded, Mechanism, Noised, Releases, Spec
from fedsketch.privacy.mechanisms.encodings import ROUNDING_MARGIN, split
from fedsketch.privacy.mechanisms.exchange import Exchange, Steps, Tensors
from fedsketch.privacy.secure_sum import Grid, Member, SecureSumServer, SumTerms, messages


class _Phase(Exchange):
    def __init__(self, server: SecureSumServer) -> None:
        example = messages.write(messages.Phase(server.phase), bytes(server.largest_reply))
        super().__init__("secure", sorted(server.awaited), example, server.phase)
        self._server = server

    def requests(self, held: range) -> dict[int, Tensors]:
        return {client: self._server.request(client) for client in sorted(self.awaited) if client in held}

    def add(self, client: int, reply: Tensors) -> None:
        self._server.receive(client, {name: x.cpu() for name, x in reply.items()})


class SharedNoise(Mechanism):
    """Without the colluders' shares, those of a quorum make up the whole noise."""

    topic = "secure"
    counts_colluders = True

    def _secret_shares(self, members: int, nodes: int | None) -> int:
        """The fewest shares in a total that colluders do not know. With no `nodes`, each client is one.

        Nodes that hold a quorum can unmask any client. Its own share is then all that is left.
        """
        plan, quorum = self.plan, self.plan.min_clients(members)
        if (honest := quorum - plan.colluders) < 1:
            raise FedsketchError(f"a quorum of {quorum} may be all colluders, and so add no secret noise")
        if nodes is None or nodes >= plan.clients:
            return honest
        held = held_by_colluders(plan.cohorts, nodes, plan.colluders)
        size = min(held, key=lambda size: abs(size - members))  # a forecast may ask about a size that no cohort has
        return max(1, min(honest, quorum - held[size]))

    def own_multiplier(self, members: int) -> float:
        return self.plan.noise_multiplier / math.sqrt(self._secret_shares(members, self.plan.nodes))

    def shortfall(self, nodes: int | None) -> float:
        """By how much shares that are sized for colluding clients must grow for colluding nodes, in the worst round."""
        plan = self.plan
        if nodes is None:
            return 1.0
        sizes = (
            n for n in held_by_colluders(plan.cohorts, nodes, plan.colluders) if plan.min_clients(n) > plan.colluders
        )
        return math.sqrt(max((self._secret_shares(n, None) / self._secret_shares(n, nodes) for n in sizes), default=1))

    def secret_share(self) -> float:
        return 1 / self.shortfall(self.plan.exposed_to)

    def own_share(self) -> float:
        """That of a simulation, which is the least, since a run may have been resumed on other nodes."""
        return 1 / math.sqrt(self._secret_shares(self.plan.cohorts.largest, None))

    def multiplier_for_ledger(self, trust: str, members: int) -> float:
        return self.own_multiplier(members) if trust == "nobody" else self.plan.noise_multiplier

    def require_cohort(self, members: int) -> None:
        secure_sum.require_sound(members, self.plan.min_clients(members), self.plan.colluders)

    def grid(self, units: float | None, members: int) -> Grid:
        """The integers that a cohort's values are rounded to, if `units` are expected in its sum."""
        plan = self.plan
        assert plan.clip_norm is not None
        if units is None:
            return Grid.widest(self.own_multiplier(members) * plan.clip_norm)
        largest = plan.protected.most_in_a_total(units, members) * plan.clip_norm
        return Grid.fitting(self.own_multiplier(members) * plan.clip_norm, largest, members)

    def least_bits(self, units: float | None) -> int:
        return self.grid(units, self.plan.cohorts.largest).bits

    def terms(self, spec: Spec) -> SumTerms:
        plan, cohort = self.plan, tuple(self.plan.cohorts.members(spec.round))
        assert spec.after_noise is None
        self.require_cohort(len(cohort))
        # A node relies on the others' shares. If they size them for other nodes, its keys do not fit theirs.
        nodes = f" {plan.nodes}" if 1 < (plan.nodes or 1) < plan.clients else ""
        context = hashlib.sha256(f"{spec.round} {spec.context}{nodes}".encode()).digest()
        bits = self.grid(spec.units, len(cohort)).bits
        return SumTerms(cohort, plan.min_clients(len(cohort)), spec.cells + spec.counts, bits, context)

    def message_forms(self, spec: Spec, members: int) -> tuple[list[Tensors], list[Tensors]]:
        return messages.forms(members, spec.cells + spec.counts, self.grid(spec.units, members).bits)

    def add_local_noise(self, bounded: Bounded, client: int, step: int, members: int = 1) -> Tensor:
        return self._with_noise(bounded.values.double(), self.own_multiplier(members), "worker", client, step)

    def upload(
        self, spec: Spec, clients: Sequence[int], releases: Releases, secrets: dict[int, Tensors]
    ) -> Iterator[Tensors]:
        secrets.update({client: {} for client in clients})
        return (self.go_on(spec, client, {}, releases, secrets[client]) for client in clients)

    def go_on(self, spec: Spec, client: int, request: Tensors, releases: Releases, secrets: Tensors) -> Tensors:
        terms = self.terms(spec)

        def values() -> Tensor:
            (released,) = releases([client])
            return self.grid(spec.units, len(terms.members)).encode(released.cpu())

        return Member(terms, client, secrets).respond({name: x.cpu() for name, x in request.items()}, values)

    def aggregate(self, spec: Spec, cohort: Sequence[int]) -> Steps[Noised]:
        try:
            self.require_cohort(len(cohort))
        except FedsketchError as reason:
            raise Abandoned(str(reason)) from None
        server, total = SecureSumServer(self.terms(spec)), None
        while total is None:
            yield _Phase(server)
            total = server.advance()
        return self._noised(total, spec, len(cohort), sorted(server.survivors))

    def _noised(self, total: Tensor, spec: Spec, members: int, present: Sequence[int]) -> Noised:
        grid, multiplier = self.grid(spec.units, members), self.total_multiplier(members, len(present))
        variance = (multiplier * (self.plan.clip_norm or 0)) ** 2 + ROUNDING_MARGIN * len(present) * grid.step**2 / 12
        return Noised(split(grid.decode(total).to(spec.like.device), spec.cells), present, multiplier, variance)
