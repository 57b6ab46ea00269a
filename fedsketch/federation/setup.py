"""The parts of a run, on which the server and all its clients agree. `config/builder.py` makes them from settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import nn

from fedsketch.methods import Method
from fedsketch.methods.aimed import Aimer
from fedsketch.optim import Optimizer
from fedsketch.privacy.plan import Plan
from fedsketch.problem.statistic import Statistic
from fedsketch.problem.task import Task

if TYPE_CHECKING:
    from fedsketch.federation.controllers import Controller
    from fedsketch.federation.replica import Replica
    from fedsketch.federation.worker import Operator, Worker


@dataclass(frozen=True)
class Setup:
    text: str  # the settings and the plan as JSON, from which a node builds the same parts
    purpose: str  # in a few words, for ledgers
    plan: Plan
    units: float | None  # expected in a step, if their number is declared. Otherwise the first stage counts them
    members: int  # expected in a cohort
    upload_bits: int
    broadcast_bits: int
    seed: int  # of the first weights
    compression: float | None  # None if the server sets it round by round
    optimizer: Optimizer
    learning_rate: Callable[[int], float]  # in a round
    weight_decay: float
    build_method: Callable[[nn.Module, float], Method]  # for a model, at a compression
    build_worker: Callable[["Replica", Task, Sequence[int], "Operator"], "Worker"]  # for some clients
    build_statistics: Callable[[Task], Sequence[Statistic]]  # one for each of the plan's stages
    build_controllers: Callable[["Replica"], list["Controller"]]
    table_bits: int | None = None  # if the model is kept as its first weights plus a table for each hash
    rotates_uploads: bool = False  # before they are dithered
    aimer: Aimer | None = None  # if the method's sketch is aimed

    def among(self, nodes: int | None, exposed_to: int | None = None) -> "Setup":
        """The same run on so many real nodes, each of which knows all its clients' shares of the noise."""
        if not self.plan.mechanism.counts_colluders:
            return self
        return replace(self, plan=replace(self.plan, nodes=nodes, exposed_to=exposed_to))
