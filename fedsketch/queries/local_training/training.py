"""Turns a stream of clients into a stream of tables."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import LossFn, form_of, size_of, tensors_of
from fedsketch.clipping.model import refuse_mixing_modules, trainable
from fedsketch.clipping.state import moving_state
from fedsketch.errors import FedsketchError
from fedsketch.queries.local_training.alone import train_alone
from fedsketch.queries.local_training.groups import FixedGroups, FreeGroups, Trained
from fedsketch.queries.local_training.local_steps import Client, LocalSteps
from fedsketch.sketch.factored import FactoredSketch

_MICROBATCH = 1024
_WINDOW_BYTES = 1 << 26  # for the clients that are in hand at once
_BLOCK_CELLS = 1 << 20  # a block is still in cache when it is clipped

Window = list[tuple[Client, tuple | None]]  # clients, each with the key of its group if it has one


class LocalTraining:
    """Each client takes `steps` steps of plain SGD from the model's weights, which are left as they were found.

    Args:
        loss_fn: `loss_fn(model, batch)` returns one loss for each example, and a step descends their mean.
        batch_size: the examples in a step. None, or more than a client has, means all of its examples.
        microbatch: the most examples in one pass. By default a minibatch is split beyond 1,024.
        expected: how many clients a call seldom exceeds.
        proximal: FedProx's mu. A step descends the loss plus `proximal / 2 * ||w - w0||²`, where w0 is the start.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        steps: int,
        batch_size: int | None,
        microbatch: int | None = None,
        expected: int = 8,
        *,
        proximal: float = 0.0,
    ) -> None:
        for name, value in (("steps", steps), ("batch_size", batch_size), ("microbatch", microbatch)):
            if value is not None and value < 1:
                raise FedsketchError(f"local training needs {name} of at least 1, not {value}")
        if not 0 <= proximal < math.inf:
            raise FedsketchError(f"local training needs a finite proximal term of at least 0, not {proximal}")
        refuse_mixing_modules(model)
        self._local_steps = LocalSteps(model, loss_fn, steps, batch_size, microbatch or _MICROBATCH, proximal)
        self._parameters = list(trainable(model).values())
        self._may_group = not any(p.element_size() < 4 or p._backward_hooks for p in self._parameters)
        self._tried: set[Hashable] = set()
        limits = self._local_steps, _WINDOW_BYTES, microbatch
        self._groups = FreeGroups(*limits) if steps == 1 else FixedGroups(*limits, expected)

    def table_alone(self, client: Client, lr: float, sketch: FactoredSketch) -> Tensor:
        """One row of `tables`, which no other client has any effect on."""
        if not size_of(client[1]):
            return self._parameters[0].new_zeros(sketch.layout.cells, dtype=torch.float32)
        return sketch.sketch(train_alone(self._local_steps, client, lr)).div_(self._local_steps.steps)

    def tables(self, clients: Iterable[Client], lr: float, sketch: FactoredSketch) -> Iterator[Tensor]:
        """Float32 blocks with a row for each (seed, data), in order: the sketch of the mean of its steps' gradients.

        That mean is (w0 - w) / (lr * steps), so it includes the proximal term. Rows are not clipped. The other clients
        may change a row's last rounding, and none that a step could magnify.
        """
        if torch.is_inference_mode_enabled():
            raise FedsketchError("clients cannot train under torch.inference_mode(); torch.no_grad() is fine")
        window: Window = []
        held = 0
        for client in clients:
            self._try_state(client)
            key, needed = self._place(client)
            if window and held + needed > _WINDOW_BYTES:
                yield from self._blocks(window, lr, sketch)
                window, held = [], 0
            window.append((client, key))
            held += needed
        yield from self._blocks(window, lr, sketch)

    def _try_state(self, client: Client) -> None:
        """Refuses state that follows the examples. It would be put back after each client, and so never learn."""
        if size_of(client[1]) and (form := form_of(client[1])) not in self._tried:
            moving_state(self._local_steps.model, self._local_steps.loss_fn, client[1])
            self._tried.add(form)

    def _place(self, client: Client) -> tuple[tuple | None, int]:
        """The key of the client's group, if it should have one, and the bytes that it needs."""
        held = 4096 + sum(x.nbytes for x in tensors_of(client[1]))
        fits = 0 < self._local_steps.width(size_of(client[1])) <= self._local_steps.microbatch
        if not (fits and self._may_group) or torch.is_autocast_enabled(self._parameters[0].device.type):
            return None, held
        key, needed = self._groups.place(client)
        return key, held + needed

    def _trained(self, window: Window, lr: float) -> Trained:
        """Trains those that can go together, and gives their places in the window."""
        alike = defaultdict(list)
        for place, (_, key) in enumerate(window):
            if key is not None:
                alike[key].append(place)
        for key, places in alike.items():
            for group, weights in self._groups.train(key, [window[place][0] for place in places], lr):
                yield [places[member] for member in group], weights

    def _blocks(self, window: Window, lr: float, sketch: FactoredSketch) -> Iterator[Tensor]:
        groups = list(self._trained(window, lr))
        member = {place: (number, row) for number, (group, _) in enumerate(groups) for row, place in enumerate(group)}
        cells, steps = sketch.layout.cells, self._local_steps.steps
        height = max(1, _BLOCK_CELLS // cells)
        for first in range(0, len(window), height):
            places = range(first, min(first + height, len(window)))
            block = self._parameters[0].new_empty(len(places), cells, dtype=torch.float32)
            rows = defaultdict(list)
            for place in places:
                if place in member:
                    rows[member[place][0]].append(place - first)
                else:
                    block[place - first] = self.table_alone(window[place][0], lr, sketch)
            for number, at in rows.items():
                start = member[first + at[0]][1]
                out = block if len(at) == len(block) else block.new_empty(len(at), cells)
                for name, weight in groups[number][1].items():
                    for part in sketch.parts[name]:
                        weight.sketch(part, slice(start, start + len(at)), part.scale / steps, out[:, part.cells])
                if out is not block:
                    block[at] = out
            yield block
