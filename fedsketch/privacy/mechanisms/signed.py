"""Shared noise under the secure sum of one exchange, which holds against a server that cheats."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fedsketch.errors import Abandoned, FedsketchError
from fedsketch.privacy.mechanisms.base import Noised, Releases, Spec
from fedsketch.privacy.mechanisms.exchange import Exchange, Steps, Tensors
from fedsketch.privacy.mechanisms.shared import SharedNoise
from fedsketch.privacy.secure_sum import messages, packing
from fedsketch.privacy.secure_sum.messages import Phase


class _MaskedSum(Exchange):
    def __init__(self, members: Sequence[int], cells: int, bits: int) -> None:
        super().__init__("upload", members, _blank(cells, bits))
        self.total, self._bits = np.zeros(cells, np.uint32), bits

    def add(self, client: int, reply: Tensors) -> None:
        payload = messages.read(Phase.MASKED, reply)
        messages.require_size(payload, packing.packed_size(len(self.total), self._bits))
        self.total += packing.unpack(payload, len(self.total), self._bits)


def _blank(cells: int, bits: int) -> Tensors:
    return messages.write(Phase.MASKED, bytes(packing.packed_size(cells, bits)))


class SignedNoise(SharedNoise):
    """The server chooses each cohort among the clients that are there, and a total needs every member's upload.

    So it holds all the shares but the colluders', whatever the server does. A real node holds one client.
    """

    topic = "upload"
    trust = "secure-sum"
    needs_keys = True

    def _secret_shares(self, members: int, nodes: int | None) -> int:
        self.require_cohort(members)
        return members - self.plan.colluders

    def shortfall(self, nodes: int | None) -> float:
        return 1.0

    def own_share(self) -> float:
        return 1.0

    def require_cohort(self, members: int) -> None:
        plan = self.plan
        super().require_cohort(plan.clients)
        if not plan.min_clients(plan.clients) <= members <= plan.clients:
            raise FedsketchError(f"a cohort of {members} is below the quorum of {plan.min_clients(plan.clients)}")

    def message_forms(self, spec: Spec, members: int) -> tuple[list[Tensors], list[Tensors]]:
        return [_blank(spec.cells + spec.counts, self.grid(spec.units, members).bits)], []

    def upload(
        self, spec: Spec, clients: Sequence[int], releases: Releases, secrets: dict[int, Tensors]
    ) -> Iterator[Tensors]:
        assert spec.mask and spec.after_noise is None
        grid = self.grid(spec.units, spec.members)
        for client, released in zip(clients, releases(clients), strict=True):
            cells = grid.encode(released.cpu()).numpy().astype(np.uint32)
            yield messages.write(Phase.MASKED, packing.pack(cells + spec.mask(client, len(cells)), grid.bits))

    def aggregate(self, spec: Spec, cohort: Sequence[int]) -> Steps[Noised]:
        grid = self.grid(spec.units, len(cohort))
        uploads = _MaskedSum(cohort, spec.cells + spec.counts, grid.bits)
        yield uploads
        if uploads.awaited:
            raise Abandoned(
                f"{len(uploads.heard)} of the cohort's {len(cohort)} clients answered, and its sum needs all"
            )
        return self._noised(torch.from_numpy(uploads.total.astype(np.int64)), spec, len(cohort), cohort)
