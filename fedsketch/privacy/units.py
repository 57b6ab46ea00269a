"""The privacy unit: what two neighbouring data sets differ in, and so what is sampled and clipped as one."""

import math
from abc import ABC, abstractmethod

from torch import Tensor

_MISCOUNT = 1.5  # how many times the declared number of units there may really be
TAIL = 7.0  # deviations, which are exceeded with a chance below 1e-10


class Unit(ABC):
    within_client: bool  # whether a client holds many units and samples them itself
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


UNITS: dict[str, Unit] = {"example": Example(), "client": Client()}
