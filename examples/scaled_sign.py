"""A compression method that sends one bit for each parameter, both ways. From the root of the checkout:

    fedsketch run --method examples.scaled_sign:ScaledSign

Each sender keeps what its signs leave out, and adds it to its next message. A client does so with its own gradient,
so this is a `WorkerMethod`, and the run gets worker noise.
"""

from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from fedsketch.methods import WorkerMethod

Tensors = dict[str, Tensor]


class ScaledSign(WorkerMethod):
    takes = MappingProxyType({})  # a message has one size, so --compression and --top-k are refused

    def compress(self, vector: Tensor, state: Tensors) -> Tensors:
        wanted = vector + state.get("error", 0)
        signs = torch.from_numpy(np.packbits((wanted > 0).numpy(force=True))).to(vector.device)
        message = {"signs": signs, "scale": wanted.abs().mean(0, keepdim=True)}
        state["error"] = wanted - self.expand(message)
        return message

    def expand(self, message: Tensors) -> Tensor:
        bits = np.unpackbits(message["signs"].numpy(force=True), count=self.parameters)
        return (2 * torch.from_numpy(bits).to(message["scale"]) - 1) * message["scale"]

    def upload(self, gradient: Tensor, round: int, state: Tensors) -> Tensors:
        return self.compress(gradient, state)

    def decode(self, upload: Tensors) -> Tensors:
        return {"gradient": self.expand(upload)}

    def broadcast(self, mean: Tensors, round: int, state: Tensors) -> Tensors:
        return self.compress(mean["gradient"], state)

    def estimate(self, broadcast: Tensors, round: int) -> Tensor:
        return self.expand(broadcast)
