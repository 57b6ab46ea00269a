"""A trusted server adds the noise, once, to the sum of the uploads."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.privacy.correlated import CorrelatedNoise
from fedsketch.privacy.dither import Dither, RotatedDither
from fedsketch.privacy.mechanisms.base import Spec
from fedsketch.privacy.mechanisms.encodings import Encoding, joined, split
from fedsketch.privacy.mechanisms.exchange import Limits, PlainSum, Tensors
from fedsketch.privacy.mechanisms.plain import PlainMechanism
from fedsketch.privacy.secure_sum.messages import to_bytes, to_tensor
from fedsketch.sketch.quantising import pack, unpack

_ROUNDING_SHARES = {4: 0.02, 8: 0.002, 16: 1e-6}  # the variance that dither adds to the sum, over the noise's
_ALIGNMENT = 0.1  # how much a client's examples are taken to have in common
_AT_ONCE = 1 << 17  # cells of several clients that are rotated together, so that they stay in the cache


class Dithered(Encoding):
    """Rounding that is sound before the noise (privacy/dither.py). The key travels with the upload."""

    def __init__(self, dither: Dither, cells: int, key_of: Callable[[int | None], bytes]) -> None:
        super().__init__(dither.bits)
        self.dither, self._cells, self._key_of = dither, cells, key_of
        self.at_once = max(1, _AT_ONCE // max(cells, _AT_ONCE // 16))

    def encode(self, sketch: Tensor, client: int | None) -> Tensors:
        return self.encode_each([sketch], [client])[0]

    def encode_each(self, sketches: Sequence[Tensor], clients: Sequence[int | None]) -> list[Tensors]:
        keys = list(map(self._key_of, clients))
        levels = self.dither.encode_each(sketches, keys).sub_(2 ** (self.bits - 1))
        return [{"table": pack(row, self.bits), "key": to_tensor(key)} for row, key in zip(levels, keys, strict=True)]

    def decode(self, upload: Tensors) -> Tensors:
        parts = self.still_rotated(upload)
        table = self.dither.rotated_back(parts["table"].numpy()[None], [to_bytes(upload["key"])])[0]
        return parts | {"table": torch.from_numpy(table).to(upload["table"].device)}

    def still_rotated(self, upload: Tensors) -> Tensors:
        """The upload without its dither, with the table on the CPU."""
        parts = dict(upload)
        levels = unpack(parts["table"].cpu())[: self._cells].to(torch.int32).add_(2 ** (self.bits - 1))
        return parts | {"table": torch.from_numpy(self.dither.subtracted(levels, to_bytes(parts.pop("key"))))}

    def summing(self, cohort: Sequence[int], example: Tensors, limits: Limits, decoded: Tensors) -> PlainSum:
        return _DitheredSum(self, cohort, example, limits, decoded)

    def rounded(self, norm: float) -> float:
        return norm + self.dither.step / 2 * math.sqrt(self._cells)

    def variance(self, noise: float, present: int) -> float:
        return present * self.dither.step**2 / 12


class _DitheredSum(PlainSum):
    """A rotation keeps the norm. So a table is checked and projected as it comes, and rotated back with others."""

    def __init__(
        self, encoding: Dithered, cohort: Sequence[int], example: Tensors, limits: Limits, decoded: Tensors
    ) -> None:
        super().__init__("upload", cohort, example, encoding.still_rotated, limits, decoded=decoded)
        self._encoding, self._waiting = encoding, list[tuple[np.ndarray, bytes]]()

    def _take(self, parts: Tensors, reply: Tensors) -> None:
        self._waiting.append((parts.pop("table").numpy(), to_bytes(reply["key"])))
        super()._take(parts, reply)
        if len(self._waiting) == self._encoding.at_once:
            self._add_waiting()

    def _add_waiting(self) -> None:
        if self._waiting:
            (tables, keys), self._waiting = zip(*self._waiting, strict=True), []
            table = self._total["table"]
            table += torch.from_numpy(self._encoding.dither.rotated_back(np.stack(tables), keys).sum(0)).to(
                table.device
            )

    @property
    def total(self) -> Tensors:
        self._add_waiting()
        return self._total


class CentralNoise(PlainMechanism):
    trusts_server = True

    @functools.cached_property
    def _correlated(self) -> CorrelatedNoise | None:
        plan = self.plan
        return CorrelatedNoise(plan.cycle or 1, plan.bands, self._drawn) if plan.bands > 1 else None

    def total_multiplier(self, members: int, present: int) -> float:
        return self.plan.noise_multiplier

    def multiplier_for_ledger(self, trust: str, members: int) -> float:
        if trust != "server":
            raise FedsketchError("this client's ledger does not trust the server: use --noise worker or shared")
        return self.plan.noise_multiplier

    def encoding(self, spec: Spec) -> Encoding:
        """The dither's step is small beside the noise, unless its range would then cut into a sketch."""
        plan, bits = self.plan, spec.bits
        assert plan.clip_norm is not None and spec.after_noise is None
        if bits == 32:
            return Encoding(bits)
        assert spec.units is not None
        units = spec.units / spec.members
        fine = plan.noise_multiplier * math.sqrt(12 * _ROUNDING_SHARES[bits] / spec.members)
        roomy = 4 * math.sqrt((units + (_ALIGNMENT * units) ** 2) / spec.cells) / 2 ** (bits // 2 + 1)
        dither = (RotatedDither if spec.rotates else Dither)(max(fine, roomy) * plan.clip_norm, bits)
        return Dithered(dither, spec.cells, lambda client: plan.source("dither", client, spec.round).key())

    def add_central_noise(self, total: Tensors, spec: Spec) -> Tensors:
        values = joined(total)
        noised = self._correlated.added(values, spec.round) if self._correlated else self._drawn(spec.round, values)
        return split(noised, spec.cells)

    def _drawn(self, round: int, values: Tensor) -> Tensor:
        return self._with_noise(values, self.plan.noise_multiplier, "server", round)

    def _variance_factor(self, round: int) -> float:
        return self._correlated.variance_in(round) if self._correlated else 1.0
