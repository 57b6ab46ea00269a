"""What a mechanism provides. It is the only way from a client's bounded sum to anything that is sent or used.

client:  Bounded -> add_local_noise -> upload
server:  aggregate -> Noised
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.privacy.mechanisms.encodings import Encoding
from fedsketch.privacy.mechanisms.exchange import Steps, Tensors
from fedsketch.privacy.randomness import add_noise

if TYPE_CHECKING:
    from fedsketch.privacy.plan import Plan

Releases = Callable[[Sequence[int]], Iterator[Tensor]]  # computes each client's sum, with its local noise


@dataclass(frozen=True)
class Bounded:
    """A client's sum before any noise. One unit moves it by at most the plan's clip norm. Only a query makes one."""

    values: Tensor


@dataclass(frozen=True)
class Noised:
    """A cohort's sum with all its noise, so that anything may be done with it. Only a mechanism makes one."""

    parts: Tensors
    present: Sequence[int]  # the clients in the sum; a secret if the cohort is
    multiplier: float  # the deviation of its noise, in clip norms
    variance: float  # of a cell if no unit added anything, with a margin for rounding


@dataclass(frozen=True)
class Spec:
    """All that is public about one sum, and that clients and server must agree on."""

    round: int
    cells: int  # of the sketch
    counts: int  # further cells for the adaptive clip norm, which share the sketch's bound and noise
    units: float | None  # expected in the sum, if their number is public
    members: int  # expected in the cohort; on a client that `needs_keys`, its real size
    bits: int  # for a value in an upload
    like: Tensor  # has the type and the device of the values
    context: str  # names the run
    after_noise: Encoding | None = None  # a method's own work on each client's sum, if it has any
    mask: Callable[[int, int], np.ndarray] | None = None  # on a client that `needs_keys`: its mask of so many cells
    rotates: bool = False  # whether a table is rotated at random before it is dithered


class Mechanism(ABC):
    topic: ClassVar[str]  # of the replies to a round's first call
    trust: ClassVar[str] = "server"  # the least that a ledger or a site must grant, against a server that may cheat
    trusts_server: ClassVar[bool] = False  # whether the server sees values that lack their noise
    is_whole_on_client: ClassVar[bool] = False  # whether a client's sum has all its noise before it is uploaded
    counts_colluders: ClassVar[bool] = False  # whether a client relies on noise that others know
    needs_keys: ClassVar[bool] = False  # whether a cohort is the clients whose signed keys the server lists

    def __init__(self, plan: "Plan") -> None:
        self.plan = plan

    # How much noise there is, in clip norms

    def own_multiplier(self, members: int) -> float:
        """The noise that one member of a cohort adds."""
        return 0.0

    def total_multiplier(self, members: int, present: int) -> float:
        """The noise in a round's sum."""
        return self.own_multiplier(members) * (present * self.plan.local_steps) ** 0.5

    def secret_share(self) -> float:
        """The share of the plan's noise that is unknown to any observer whom the guarantee covers."""
        return 1.0

    def own_share(self) -> float:
        """The least share of the plan's noise that a client adds itself."""
        return 1.0

    def reach(self, sites: int) -> float:
        """By how many clip norms a unit that lies on so many clients can move what gets one draw of noise."""
        return sites

    def multiplier_for_ledger(self, trust: str, members: int) -> float:
        """The noise that a ledger may count on. `trust` says whose noise it accepts beside its client's own."""
        return self.plan.noise_multiplier

    def _with_noise(self, values: Tensor, multiplier: float, *purpose: object) -> Tensor:
        assert self.plan.clip_norm is not None
        return add_noise(values, multiplier * self.plan.clip_norm, self.plan.source(*purpose))

    # What it can sum

    def require_cohort(self, members: int) -> None:  # noqa: B027
        """Refuses a size of cohort whose sum would not be private. A round with such a cohort is passed over."""

    def least_bits(self, units: float | None) -> int:
        """The fewest bits in which a value can be uploaded, if `units` are expected in a sum."""
        return 0

    @abstractmethod
    def message_forms(self, spec: Spec, members: int) -> tuple[list[Tensors], list[Tensors]]:
        """Stand-ins for what a member sends, and for what it is sent after the first call, if nobody drops out."""

    # The client's side

    def add_local_noise(self, bounded: Bounded, client: int, step: int, members: int = 1) -> Tensor:
        """Steps are counted over the whole run."""
        return bounded.values

    @abstractmethod
    def upload(
        self, spec: Spec, clients: Sequence[int], releases: Releases, secrets: dict[int, Tensors]
    ) -> Iterator[Tensors]:
        """Each client's reply to the round's first call. `secrets` keeps, by client, what later exchanges need."""

    def go_on(self, spec: Spec, client: int, request: Tensors, releases: Releases, secrets: Tensors) -> Tensors:
        """A client's reply in a later phase."""
        raise FedsketchError("received a phase of a secure sum, which this run does not have")

    # The server's side

    @abstractmethod
    def aggregate(self, spec: Spec, cohort: Sequence[int]) -> Steps[Noised]:
        """Yields the exchanges that the sum takes. Raises `Abandoned` if too few clients answer."""

    def aggregate_answers(self, spec: Spec, total: Noised, members: int, index: Tensor) -> Steps[Tensor]:
        """A second exchange: the sum of the values that the clients in `total` hold at `index`."""
        raise FedsketchError("a second exchange needs --noise worker")
