"""What the round needs to know about a learning problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn


@dataclass(frozen=True)
class Task:
    build_model: Callable[[], nn.Module]
    loss: LossFn
    score: Callable[[nn.Module, Batch], dict[str, Tensor]]  # each metric, for each example
    client_data: Callable[[int], Batch]  # no example belongs to two clients
    test_data: Batch | None  # the server's own, and public
    train_size: int  # over all clients, and public
    clients: int
    model: str = ""  # the name of the network, among those of the task
    redrawn_data: Callable[[int, int], Batch] | None = None  # by client and epoch, if examples change clients
    client_name: Callable[[int], str] = str  # what a ledger calls the client: the same in every run on this data
    files: Mapping[str, bytes] = field(default_factory=dict)  # public files that a run stores beside its model
