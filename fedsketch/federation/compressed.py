"""The uploads of a method that compresses on each client. A mechanism uses them only after the whole noise."""

from collections import defaultdict

from torch import Tensor

from fedsketch.methods import WorkerMethod
from fedsketch.methods.base import Tensors
from fedsketch.privacy.mechanisms.encodings import Encoding
from fedsketch.sketch.quantising import quantise


class Compressed(Encoding):
    def __init__(self, method: WorkerMethod, round: int, bits: int, memories: defaultdict[int, Tensors] | None) -> None:
        super().__init__(bits)
        self._method, self._round, self._memories = method, round, memories

    def encode(self, sketch: Tensor, client: int | None) -> Tensors:
        memory = {} if client is None or self._memories is None else self._memories[client]
        return quantise(self._method.upload(sketch, self._round, memory), self.bits)

    def decode(self, upload: Tensors) -> Tensors:
        """The adaptive clip norm's count travels beside the method's upload, and is none of its business."""
        parts = super().decode(upload)
        count = {"count": parts.pop("count")} if "count" in parts else {}
        return self._method.decode(parts) | count

    def limits(self, parts: Tensors, norm: float) -> dict[str, float]:
        return self._method.norm_limits(parts, self.rounded(norm), self._round)
