"""A model as its first weights plus a table for each hash.

Under SGD, a method that decodes linearly moves the weights by the decoded sum of its broadcasts, momentum included.
So the server takes its steps on the table of the hash, in full precision, and the model is *defined* by the rounded
tables. Whoever has those has the server's very weights, however many rounds it has missed. All of this comes after the
noise.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.kernels.reference import wide
from fedsketch.methods.base import Tensors
from fedsketch.sketch.quantising import dequantise, quantise

_FADED = 0.05  # the share of a hash's momentum that is given up, so that its table stops changing


def fading_rounds(momentum: float) -> int:
    """For how long a table goes on changing after the last round of its hash."""
    return math.ceil(math.log(_FADED) / math.log(momentum)) if momentum else 0


@dataclass(frozen=True)
class Holding:
    """When tables begin and end. One is *open* while it may change, and *closed* from then on."""

    rounds: int  # that share a hash
    momentum: float

    def current(self, round: int) -> int:
        """The number of the round's hash."""
        return round // self.rounds

    def first_open(self, round: int) -> int:
        """The number of the oldest table that the round changes."""
        return max(0, (round - fading_rounds(self.momentum)) // self.rounds)

    def last_round(self, number: int) -> int:
        """The last that changes this table."""
        return (number + 1) * self.rounds + fading_rounds(self.momentum) - 1


class Tables:
    """From the first weights on, each table in turn takes `weights` to `decay * weights + decode(table, number)`."""

    def __init__(
        self, first: Tensor, blank: Tensors, hashes: int, decode: Callable[[Tensor, int], Tensor], bits: int
    ) -> None:
        """`blank` is a `table` of zeros, with a `decay` of 1 if the weights decay. A run has so many `hashes`."""
        self._first, self._device = wide(first).to("cpu", copy=True), first.device
        self._blank, self._hashes, self._decode, self._bits = blank, hashes, decode, bits
        self._form = self._rounded(blank)
        self.bytes_each = sum(x.nbytes for x in self._form.values()) + 8  # with its number
        self.bytes_of_weights = self._first.nbytes
        self.reset()

    def reset(self) -> None:
        self.rounded: dict[int, Tensors] = {}  # by the number of their hash, ascending
        self.first_open = 0
        self._closed = self._first.to(self._device)  # the weights after the closed tables
        self.is_whole = True  # whether every table since the first weights is here

    def weights(self) -> Tensor:
        return self._after(self._closed, self.open)

    @property
    def open(self) -> list[int]:
        return [number for number in self.rounded if number >= self.first_open]

    def _after(self, weights: Tensor, numbers: Iterable[int]) -> Tensor:
        for number in numbers:
            values = dequantise(self.rounded[number])
            weights = weights * values.get("decay", 1) + self._decode(values["table"], number)
        return weights

    def _rounded(self, values: Tensors) -> Tensors:
        return values | quantise({"table": values["table"].clone()}, self._bits)

    def _close_before(self, first_open: int) -> None:
        """Keeps one closed table more than is ever worth sending, so that a gap is never sent."""
        self._closed = self._after(self._closed, (number for number in self.open if number < first_open))
        self.first_open = first_open
        closed = [number for number in self.rounded if number < first_open]
        for number in closed[: -(self.bytes_of_weights // self.bytes_each + 1)]:
            del self.rounded[number]
            self.is_whole = False

    def step(self, gradient: Tensor, round: int, lr: float, decay: float, holding: Holding, state: Tensors) -> None:
        """Server: a step of SGD along a table. `state` keeps each open table before rounding, and its momentum."""
        self._close_before(holding.first_open(round))
        self.rounded.setdefault(holding.current(round), self._form)
        before = wire.by_number(state)
        state.clear()
        for place, number in enumerate(self.open):
            values = dequantise(self.rounded[number])
            kept = before.get(number) or {"table": values["table"], "velocity": self._blank["table"]}
            velocity = holding.momentum * kept["velocity"] + (gradient if number == holding.current(round) else 0)
            values["table"] = decay * kept["table"] - lr * velocity
            if "decay" in values and place == 0:  # it scales all that the closed tables hold
                values["decay"] = decay * values["decay"]
            self.rounded[number] = self._rounded(values)
            state |= wire.prefixed(number, {"table": values["table"], "velocity": velocity})

    # As tensors

    def packed(self, numbers: list[int], with_weights: bool = False) -> Tensors:
        """These tables, and perhaps the weights after all the closed ones."""
        tables = [self.rounded[number] for number in numbers]
        return self._packed(numbers, tables) | ({"closed": self._closed} if with_weights else {})

    def _packed(self, numbers: list[int], tables: list[Tensors]) -> Tensors:
        stacks = {name: torch.stack([table[name] for table in tables]) for name in self._form if tables}
        return {"numbers": torch.tensor([self.first_open, *numbers]), **stacks}

    def example(self) -> Tensors:
        """Has the form of one packed table."""
        return self._packed([0], [self._form])

    def shortest(self, numbers: list[int], has_first: bool = True) -> Tensors:
        """For one who lacks these tables: those, or the weights in place of the closed ones if that is shorter."""
        closed = sum(number < self.first_open for number in numbers)
        if has_first and closed * self.bytes_each <= self.bytes_of_weights:
            return self.packed(numbers)
        return self.packed(self.open, with_weights=True)

    def take(self, packed: Tensors) -> None:
        """Takes what `packed` or `shortest` has made. Anything else raises, and changes nothing."""
        first_open, *numbers = self._numbers_in(packed)
        if "closed" in packed:
            self._closed, self.first_open = packed["closed"].to(self._device, copy=True), first_open
            self.rounded, self.is_whole = {}, False
        for row, number in enumerate(numbers):
            self.rounded[number] = {name: packed[name][row].to(self._device, copy=True) for name in self._form}
        self.rounded = dict(sorted(self.rounded.items()))
        self._close_before(first_open)

    def _numbers_in(self, packed: Tensors) -> list[int]:
        listed = packed.get("numbers", torch.zeros(0))
        if listed.dtype == torch.int64 and listed.dim() == 1 and len(listed):
            count, numbers = len(listed) - 1, listed.tolist()
            form = {name: (x.dtype, (count, *x.shape)) for name, x in self._form.items() if count}
            form |= {"closed": (self._first.dtype, self._first.shape)} if "closed" in packed else {}
            fits = form == {name: (x.dtype, tuple(x.shape)) for name, x in packed.items() if name != "numbers"}
            if fits and all(0 <= number < self._hashes for number in numbers):
                return numbers
        raise FedsketchError("the tables do not fit this model and its compression")
