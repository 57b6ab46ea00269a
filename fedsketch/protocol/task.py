"""What the round needs to know about a learning problem."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn


@dataclass(frozen=True)
class Task:
    build_model: Callable[[], nn.Module]
    loss: LossFn
    score: Callable[[nn.Module, Batch], dict[str, Tensor]]  # each metric, for each example
    client_data: Callable[[int], Batch]  # no example belongs to two clients
    test_data: Batch  # the server's own, and public
    train_size: int  # over all clients, and public
    redrawn_data: Callable[[int, int], Batch] | None = None  # by client and epoch, if examples change clients
