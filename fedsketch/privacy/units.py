"""The privacy unit: what two neighbouring data sets differ in, and so what is sampled and clipped as one."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fedsketch.clipping.batches import Batch, gather, size_of, take

if TYPE_CHECKING:
    from fedsketch.privacy.randomness import Source

_MISCOUNT = 1.5  # how many times the declared number of units there may really be
TAIL = 7.0  # deviations, which are exceeded with a chance below 1e-10


class Rows(NamedTuple):
    """Examples, and the units that they belong to."""

    batch: Batch
    units: Tensor | None  # each row's, numbered from 0 with no gaps; None if each row is a unit

    @classmethod
    def grouped(cls, batch: Batch, ids: Tensor | None) -> "Rows":
        return cls(batch, None if ids is None else ids.unique(return_inverse=True)[1])

    def chosen(self, mask: Tensor) -> "Rows":
        """The rows at which `mask` is true, in their order."""
        index = mask.nonzero()[:, 0]
        return Rows.grouped(take(self.batch, index), None if self.units is None else self.units[index])

    def sample(self, source: "Source", rate: float) -> "Rows":
        """Each unit with all its rows, independently with probability `rate`."""
        if rate == 1 or not size_of(self.batch):
            return self
        if self.units is None:
            return Rows(gather(self.batch, source.poisson_sample(size_of(self.batch), rate)), None)
        drawn = source.poisson_sample(int(self.units.max()) + 1, rate)
        return self.chosen(torch.isin(self.units, drawn.to(self.units.device)))


class Unit(ABC):
    within_client: bool  # whether a client holds many units and samples them itself
    has_ids = False  # whether the task says which unit each example belongs to
    # Words for the privacy statement:
    neighbours: str
    contribution: str = "gradient"
    public: str  # the numbers that are taken as known
    protected_less: str
    premise: str = ""

    @abstractmethod
    def most_on_a_client(self, expected: float) -> float:
        """The most units that one honest client plausibly has in a step, if `expected` join it over all clients."""

    @abstractmethod
    def most_in_a_total(self, expected: float, members: int) -> float:
        """The most units in a cohort's sum, but for a chance below 1e-20."""

    def took_part(self, norms: Tensor) -> Tensor:
        """Which units the adaptive clip norm counts, given the norms of their sketches."""
        return norms.isfinite()


class Example(Unit):
    within_client = True
    neighbours = "adding or removing one training example"
    public = "numbers of examples and clients"
    protected_less = "a person with several examples"
    premise = " The guarantee takes as fixed which client holds each of the other examples."

    def most_on_a_client(self, expected: float) -> float:
        mean = _MISCOUNT * expected  # one client may hold all the examples
        return mean + TAIL * math.sqrt(mean) + 2 * TAIL

    def most_in_a_total(self, expected: float, members: int) -> float:
        return expected + 10 * math.sqrt(expected) + 40


class Person(Example):
    """All the examples that have one id."""

    has_ids = True
    neighbours = "adding or removing one person with all their examples"
    public = "numbers of people and clients"
    protected_less = "a person who has several ids at one client"
    premise = " The guarantee takes as fixed which clients hold each of the other people."


class Client(Unit):
    """All the data of one client. A client that is removed sends zero."""

    within_client = False
    neighbours = "adding or removing all the data of one client (a removed client sends zero)"
    contribution = "update"
    public = "number of clients"
    protected_less = "a person whose data lies on several clients"

    def most_on_a_client(self, expected: float) -> float:
        return 1

    def most_in_a_total(self, expected: float, members: int) -> float:
        return members

    def took_part(self, norms: Tensor) -> Tensor:
        return norms.isfinite() & (norms > 0)


UNITS: dict[str, Unit] = {"example": Example(), "person": Person(), "client": Client()}
