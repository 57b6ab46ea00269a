"""Mechanisms whose server reads each client's upload."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from fedsketch.errors import Abandoned
from fedsketch.privacy.mechanisms.base import Bounded, Mechanism, Noised, Releases, Spec
from fedsketch.privacy.mechanisms.encodings import ROUNDING_MARGIN, Encoding, split
from fedsketch.privacy.mechanisms.exchange import PlainSum, Steps, Tensors
from fedsketch.privacy.units import TAIL
from fedsketch.sketch.quantising import dequantise, quantise

_FLOAT_MARGIN = 1.01


class PlainMechanism(Mechanism):
    """A sum in one exchange. Subclasses add the noise before it or after it."""

    topic = "upload"

    def encoding(self, spec: Spec) -> Encoding:
        return spec.after_noise or Encoding(spec.bits)

    def upload(
        self, spec: Spec, clients: Sequence[int], releases: Releases, secrets: dict[int, Tensors]
    ) -> Iterator[Tensors]:
        encoding = self.encoding(spec)
        pairs = zip(clients, releases(clients), strict=True)
        while some := dict(itertools.islice(pairs, encoding.at_once)):
            yield from _encoded(encoding, spec, list(some.values()), list(some))

    def message_forms(self, spec: Spec, members: int) -> tuple[list[Tensors], list[Tensors]]:
        return _encoded(self.encoding(spec), spec, [spec.like.new_zeros(spec.cells + spec.counts)], [None]), []

    def aggregate(self, spec: Spec, cohort: Sequence[int]) -> Steps[Noised]:
        encoding, (example, decoded) = self.encoding(spec), self._example(spec)
        limits = functools.partial(self.limits, spec)
        uploads = encoding.summing(cohort, example, limits, decoded)
        self._require_quorum(uploads, len(cohort), (yield uploads))
        present, total = sorted(uploads.heard), self.add_central_noise(uploads.total, spec)
        multiplier = self.total_multiplier(len(cohort), len(present))
        noise = (multiplier * (self.plan.clip_norm or 0)) ** 2 * self._variance_factor(spec.round)
        return Noised(total, present, multiplier, noise + ROUNDING_MARGIN * encoding.variance(noise, len(present)))

    def aggregate_answers(self, spec: Spec, total: Noised, members: int, index: Tensor) -> Steps[Tensor]:
        assert self.is_whole_on_client
        example = quantise({"exact": spec.like.new_zeros(len(index))}, spec.bits)
        limits = functools.partial(self.limits, spec)
        answers = PlainSum("answer", total.present, example, dequantise, limits, {"index": index})
        self._require_quorum(answers, members, (yield answers))
        return answers.total["exact"]

    def add_central_noise(self, total: Tensors, spec: Spec) -> Tensors:
        return total

    def limits(self, spec: Spec, parts: Tensors) -> dict[str, float]:
        """The largest norms that an honest client's reply can plausibly have, from public numbers alone."""
        plan = self.plan
        if plan.clip_norm is None or spec.units is None:
            return {}
        units = plan.local_steps * plan.protected.most_on_a_client(spec.units)
        deviation = self.own_multiplier(spec.members) * plan.clip_norm * math.sqrt(plan.local_steps)

        def largest(bound: float, cells: int) -> float:
            return _FLOAT_MARGIN * (units * bound + deviation * (math.sqrt(cells) + TAIL))

        limits = self.encoding(spec).limits(parts, largest(plan.sketch_bound, spec.cells))
        return limits | ({"count": largest(plan.count_share * plan.clip_norm, 1)} if "count" in parts else {})

    @functools.cached_property
    def _examples(self) -> dict[int, tuple[Tensors, Tensors]]:
        return {}

    def _example(self, spec: Spec) -> tuple[Tensors, Tensors]:
        """An upload, and the same decoded. Within a run, their forms follow from the sketch's size."""
        if spec.cells not in self._examples:
            made = self.message_forms(spec, spec.members)[0][0]
            upload = {name: x.to(spec.like.device) for name, x in made.items()}  # dither is made on the CPU
            self._examples[spec.cells] = upload, self.encoding(spec).decode(upload)
        return self._examples[spec.cells]

    def _variance_factor(self, round: int) -> float:
        return 1.0

    def _require_quorum(self, exchange: PlainSum, members: int, reached: int) -> None:
        """Whether a round counts must not depend on a secret cohort, or it would show who was in it."""
        plan = self.plan
        present, members = (reached, plan.clients) if plan.cohorts.secret else (len(exchange.heard), members)
        if present < plan.min_clients(members):
            raise Abandoned(f"{present} of {members} clients answered, and the quorum is {plan.min_clients(members)}")


def _encoded(encoding: Encoding, spec: Spec, sums: list[Tensor], clients: Sequence[int | None]) -> list[Tensors]:
    """The count is never rounded."""
    parts = [split(values.to(spec.like.dtype), spec.cells) for values in sums]
    uploads = encoding.encode_each([own.pop("table") for own in parts], clients)
    return [upload | count for upload, count in zip(uploads, parts, strict=True)]


class NoNoise(PlainMechanism):
    """For runs without privacy."""

    is_whole_on_client = True


class LocalNoise(PlainMechanism):
    """Each client adds the whole noise. Only the unit's own client's noise counts, so all others may collude."""

    trust = "nobody"
    is_whole_on_client = True

    def own_multiplier(self, members: int) -> float:
        return self.plan.noise_multiplier

    def reach(self, sites: int) -> float:
        return math.sqrt(sites)  # each client's sum has noise of its own

    def add_local_noise(self, bounded: Bounded, client: int, step: int, members: int = 1) -> Tensor:
        return self._with_noise(bounded.values, self.plan.noise_multiplier, "worker", client, step)
