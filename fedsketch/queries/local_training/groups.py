"""Which clients train in one pass.

Another size of group means other kernels, and so other rounding. One step keeps that at the level of rounding, so its
groups are as large as they come. Several unstable steps magnify it until one client decides the others' updates, so
their groups have a fixed size, in which a client's place is checked not to matter.
"""

from collections.abc import Hashable, Iterator, Sequence

import torch

from fedsketch.clipping import made_up
from fedsketch.clipping.batches import form_of, size_of, take
from fedsketch.clipping.padding import in_full_groups
from fedsketch.clipping.parts import Unbatchable
from fedsketch.queries.local_training.local_steps import Client, LocalSteps
from fedsketch.queries.local_training.step import Weights
from fedsketch.queries.local_training.together import Together, all_finite

_FEWEST = 4  # a smaller group is no faster than its clients alone
_ODD_CLIENTS, _ODD_EXAMPLES = 8, 512  # in a group whose minibatches have a size that few clients may share
_TRIAL_LR = 0.01

Trained = Iterator[tuple[list[int], Weights]]  # some of the clients, by their places, and a row of weights for each


class FreeGroups:
    """`budget` is in bytes, and `most` is the most examples in a pass."""

    def __init__(self, local_steps: LocalSteps, budget: int, most: int | None) -> None:
        self._local_steps, self._budget, self._most = local_steps, budget, most
        self._together: dict[Hashable, Together | None] = {}  # None where the model has failed to run that way

    def place(self, client: Client) -> tuple[tuple | None, int]:
        """The key of the client's group, if it should have one, and the bytes that it needs there."""
        size, form = size_of(client[1]), form_of(client[1])
        width = self._local_steps.width(size)
        if form not in self._together:
            try:
                self._together[form] = Together(self._local_steps, client)
            except Exception:  # if the fault is the model's or the data's, training alone raises it again
                self._together[form] = None
        together = self._together[form]
        if together is None or together.bytes_each(width) * _FEWEST > self._budget:
            return None, 0
        return (form, width, width == size), together.bytes_each(width)

    def train(self, key: tuple, clients: Sequence[Client], lr: float) -> Trained:
        """Those that are left out train alone."""
        (form, width, _), places = key, list(range(len(clients)))
        most = self._most // width if self._most else len(places)
        for group in (places[i : i + most] for i in range(0, len(places), most)):
            if len(group) >= _FEWEST and (together := self._together[form]):
                try:
                    weights = together.train([clients[place] for place in group], lr)
                except Exception:  # as in the trial
                    self._together[form] = None
                    continue
                if all_finite(weights):
                    yield group, weights


class FixedGroups:
    """As `FreeGroups`, but a client's own data decides its way. A round seldom brings more than `expected` clients."""

    def __init__(self, local_steps: LocalSteps, budget: int, most: int | None, expected: int) -> None:
        self._local_steps, self._budget, self._most, self._expected = local_steps, budget, most, expected
        self._groups: dict[tuple, tuple[Together, int] | None] = {}

    def place(self, client: Client) -> tuple[tuple | None, int]:
        size = size_of(client[1])
        key = form_of(client[1]), self._local_steps.width(size), self._local_steps.width(size) == size
        if key not in self._groups:
            try:
                self._groups[key] = self._vetted(client, *key[1:])
            except Exception:
                self._groups[key] = None
        found = self._groups[key]
        return (None, 0) if found is None else (key, found[0].bytes_each(key[1]))

    def _vetted(self, like: Client, width: int, whole: bool) -> tuple[Together, int] | None:
        """On made-up clients, each of which must get the same bits when all move up one place."""
        local_steps, random, each = self._local_steps, torch.Generator().manual_seed(0), width + (not whole)
        size = (
            self._expected
            if width == local_steps.batch_size
            else min(self._expected, _ODD_CLIENTS, _ODD_EXAMPLES // width)
        )
        size = min(size, self._most // width) if self._most else size
        if size < _FEWEST:
            return None
        with made_up.weights(local_steps.model, local_steps.loss_fn, like[1], random):
            together = Together(local_steps, (0, made_up.examples_like(like[1], 1, random)))
            size = min(size, self._budget // together.bytes_each(width))
            if size < _FEWEST:
                return None
            size -= size % _FEWEST
            examples = made_up.examples_like(like[1], size * each, random)
            clients = [(i, take(examples, slice(i * each, (i + 1) * each))) for i in range(size)]
            first, second = (together.train(order, _TRIAL_LR) for order in (clients, clients[-1:] + clients[:-1]))
        pairs = (pair for name in first for pair in zip(first[name].tensors(), second[name].tensors(), strict=True))
        return (together, size) if all(torch.equal(a.roll(1, 0), b) for a, b in pairs) else None

    def train(self, key: tuple, clients: Sequence[Client], lr: float) -> Trained:
        found = self._groups[key]
        assert found is not None
        together, size = found

        def attempt(group: list[int], _: int) -> Weights:
            weights = together.train([clients[place] for place in group], lr)
            if not all_finite(weights):
                raise Unbatchable("a client's weights are not finite")
            return weights

        for group, result in in_full_groups(list(range(len(clients))), size, attempt):
            if not isinstance(result, Exception):
                yield group, result
