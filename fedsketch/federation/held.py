"""A replica whose model is its first weights plus a table for each hash (federation/tables.py)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.replica import Replica
from fedsketch.federation.setup import Setup
from fedsketch.federation.tables import Holding, Tables
from fedsketch.methods.base import Tensors
from fedsketch.problem.task import Task
from fedsketch.sketch.quantising import dequantise


def replica_of(setup: Setup, task: Task, device: torch.device, has_first: bool = True) -> Replica:
    """Unless it `has_first`, nothing that it does depends on the trainable weights that the task builds."""
    return Replica(setup, task, device) if setup.table_bits is None else HeldReplica(setup, task, device, has_first)


class HeldReplica(Replica):
    """The server's takes the broadcasts, which then go no further. A node's takes the tables that they have changed."""

    def __init__(self, setup: Setup, task: Task, device: torch.device, has_first: bool = True) -> None:
        super().__init__(setup, task, device)
        self.holding = Holding(self.method.options.hash_rounds, self.method.options.momentum)
        self._has_first = has_first
        self.tables = self._no_tables()

    def _after_aiming(self) -> None:
        self.tables = self._no_tables()

    def _no_tables(self) -> Tables:
        setup = self.setup
        assert setup.table_bits
        blank = {"table": torch.zeros(self.method.cells, dtype=torch.float32, device=self.device)}
        blank |= {"decay": blank["table"].new_ones(1)} if setup.weight_decay else {}
        hashes = self.holding.current(max(setup.plan.rounds - 1, 0)) + 1
        first = self.weights if self._has_first else torch.zeros_like(self.weights)
        return Tables(first, blank, hashes, self._decoded, setup.table_bits)

    def _decoded(self, table: Tensor, number: int) -> Tensor:
        return self.method.estimate({"table": table}, number * self.holding.rounds)

    def apply(self, update: wire.Message, memories: Iterable[Tensors] = ()) -> None:
        if self.stage_of(update) is not None:
            return super().apply(update)
        tensors = self.turn_to(update)
        if "numbers" in tensors:
            self.tables.take(tensors)
            self.applied = update.client
        else:
            gradient, lr = dequantise(tensors)["table"].float(), self.setup.learning_rate(self.round)
            self.tables.step(gradient, self.round, lr, 1 - lr * self.setup.weight_decay, self.holding, self.state)
            self.applied += 1
        self.set_weights(self.tables.weights())
        self._move_state()
        self.round += 1

    def catch_up(self, version: int, numbers: list[int]) -> wire.Message:
        """Server: the update for a node of that version, which lacks the present form of these tables.

        In the header, the number of rounds that have been applied takes the place of a client.
        """
        return wire.Message(wire.Kind.UPDATE, self.round - 1, self.tables.shortest(numbers), self.applied, version)

    def for_a_start(self, has_first: bool = True) -> Tensors:
        """The fingerprint tells a node whether its own first weights are the run's."""
        tensors = {name: x for name, x in super().export().items() if name.startswith(("progress", "stage.", "aim."))}
        tables = self.tables.shortest(list(self.tables.rounded), has_first)
        return tensors | wire.prefixed("tables", tables) | {"fingerprint": self.fingerprint()}

    def export(self) -> Tensors:
        tables = self.tables.packed(list(self.tables.rounded), with_weights=True)
        whole = {"tables_are_whole": torch.tensor([self.tables.is_whole])}
        return super().export() | wire.prefixed("tables", tables) | whole

    def restore(self, tensors: Tensors) -> None:
        """From `export` or `for_a_start`."""
        if "progress" not in tensors or tensors["progress"].shape != (3,):
            raise FedsketchError("the tables do not say how far the run is")
        super().restore({"weights": self.weights} | tensors)  # a method may need a stage's result to decode
        self.tables.reset()
        self.tables.take(wire.under("tables", tensors))
        self.tables.is_whole = bool(tensors.get("tables_are_whole", self.tables.is_whole))
        if "weights" not in tensors:
            super().restore({"weights": self.tables.weights()} | tensors)
