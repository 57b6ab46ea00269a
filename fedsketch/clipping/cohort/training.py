"""Turns a stream of clients into a stream of tables."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn, size_of, tensors_of
from fedsketch.clipping.cohort.alone import train_alone
from fedsketch.clipping.cohort.job import Client, Job
from fedsketch.clipping.cohort.step import Weights
from fedsketch.clipping.cohort.together import Together, all_finite
from fedsketch.clipping.model import refuse_mixing_modules, trainable
from fedsketch.errors import FedsketchError
from fedsketch.sketch.factored import FactoredSketch

_MICROBATCH = 1024
_WINDOW_BYTES = 1 << 26  # for the clients that are in hand at once
_BLOCK_CELLS = 1 << 20  # a block is still in cache when it is clipped
_FEWEST = 4  # a smaller group is no faster than its clients alone

Window = list[tuple[Client, tuple | None]]  # clients, each with the key of its group if it has one


def _kind(data: Batch) -> Hashable:
    return tuple(data) if isinstance(data, Mapping) else None, *((x.shape[1:], x.dtype) for x in tensors_of(data))


class LocalTraining:
    """Each client takes `steps` steps of plain SGD from the model's weights, which are left as they were found.

    Args:
        loss_fn: `loss_fn(model, batch)` returns one loss for each example, and a step descends their mean.
        batch_size: the examples in a step. None, or more than a client has, means all of its examples.
        microbatch: the most examples in one pass. By default a minibatch is split beyond 1,024.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        steps: int,
        batch_size: int | None,
        microbatch: int | None = None,
        together: bool = True,
    ) -> None:
        for name, value in (("steps", steps), ("batch_size", batch_size), ("microbatch", microbatch)):
            if value is not None and value < 1:
                raise FedsketchError(f"local training needs {name} of at least 1, not {value}")
        refuse_mixing_modules(model)
        self._job, self._microbatch = Job(model, loss_fn, steps, batch_size, microbatch or _MICROBATCH), microbatch
        self._parameters = list(trainable(model).values())
        self._may_group = together
        self._together: dict[Hashable, Together | None] = {}  # None where the model has failed to run that way

    def tables(self, clients: Iterable[Client], lr: float, sketch: FactoredSketch) -> Iterator[Tensor]:
        """Float32 blocks with a row for each (seed, data), in order: the sketch of the mean of its steps' gradients.

        Rows are not clipped. The other clients decide which kernels compute a row, and so its rounding, but no more.
        """
        if torch.is_inference_mode_enabled():
            raise FedsketchError("clients cannot train under torch.inference_mode(); torch.no_grad() is fine")
        window: Window = []
        held = 0
        for client in clients:
            key, needed = self._place(client)
            if window and held + needed > _WINDOW_BYTES:
                yield from self._blocks(window, lr, sketch)
                window, held = [], 0
            window.append((client, key))
            held += needed
        yield from self._blocks(window, lr, sketch)

    def _place(self, client: Client) -> tuple[tuple | None, int]:
        """The key of the client's group, if it should have one, and the bytes that it needs."""
        size = size_of(client[1])
        width, kind = self._job.width(size), _kind(client[1])
        held = 4096 + sum(x.nbytes for x in tensors_of(client[1]))
        if not 0 < width <= self._job.microbatch or torch.is_autocast_enabled(self._parameters[0].device.type):
            return None, held
        if kind not in self._together:
            self._together[kind] = self._try_out(client)
        together = self._together[kind]
        if together is None or (needed := held + together.bytes_each(width)) * _FEWEST > _WINDOW_BYTES:
            return None, held
        return (kind, width, width == size), needed

    def _try_out(self, client: Client) -> Together | None:
        if not self._may_group or any(p.element_size() < 4 or p._backward_hooks for p in self._parameters):
            return None
        try:
            return Together(self._job, client)
        except Exception:  # if the fault is the model's or the data's, training alone raises it again
            return None

    def _groups(self, window: Window, lr: float) -> Iterator[tuple[list[int], Weights]]:
        """Trains those that can go together, and gives their places in the window."""
        alike = defaultdict(list)
        for place, (_, key) in enumerate(window):
            if key is not None:
                alike[key].append(place)
        for (kind, width, _), places in alike.items():
            most = self._microbatch // width if self._microbatch else len(places)
            for group in (places[i : i + most] for i in range(0, len(places), most)):
                if len(group) >= _FEWEST and (together := self._together[kind]):
                    try:
                        weights = together.train([window[place][0] for place in group], lr)
                    except Exception:  # as in the trial
                        self._together[kind] = None
                        continue
                    if all_finite(weights):
                        yield group, weights

    def _blocks(self, window: Window, lr: float, sketch: FactoredSketch) -> Iterator[Tensor]:
        groups = list(self._groups(window, lr))
        member = {place: (number, row) for number, (group, _) in enumerate(groups) for row, place in enumerate(group)}
        cells, steps = sketch.layout.cells, self._job.steps
        height = max(1, _BLOCK_CELLS // cells)
        for first in range(0, len(window), height):
            places = range(first, min(first + height, len(window)))
            block = self._parameters[0].new_empty(len(places), cells, dtype=torch.float32)
            rows = defaultdict(list)
            for place in places:
                client = window[place][0]
                if place in member:
                    rows[member[place][0]].append(place - first)
                elif size_of(client[1]):
                    torch.div(sketch.sketch(train_alone(self._job, client, lr)), steps, out=block[place - first])
                else:
                    block[place - first] = 0
            for number, at in rows.items():
                start = member[first + at[0]][1]
                out = block if len(at) == len(block) else block.new_empty(len(at), cells)
                for name, weight in groups[number][1].items():
                    for part in sketch.parts[name]:
                        weight.sketch(part, slice(start, start + len(at)), part.scale / steps, out[:, part.cells])
                if out is not block:
                    block[at] = out
            yield block
