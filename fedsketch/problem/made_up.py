"""The probe of a task that has none of its own: random inputs, in the form of its examples."""

import contextlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.errors import FedsketchError
from fedsketch.kernels import derive
from fedsketch.problem.outputs import as_rows, predict
from fedsketch.problem.probe import Probe
from fedsketch.problem.task import Task
from fedsketch.sketch.spectrum import seeded

_FEWEST, _MOST, _VALUES = 32, 1024, 2**22  # examples, and their values in all if that allows
_LARGEST_EXAMPLE = 2**24
_LEAST_PICTURE = 8
_NUMBER, _SHAPE, _BY_PLACE, _BY_NAME = "number", "shape.", "place.", "name."


def probe_of(task: Task) -> Probe:
    return task.recipe.probe or MadeUp(task)


class MadeUp(Probe):
    """What is sent is the shape of each of an example's tensors, and a zero of its type. Both are public."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def draw(self, model: nn.Module, seed: int) -> dict[str, Tensor]:
        batch = self._task.client_data(0) if self._task.test_data is None else self._task.test_data
        if isinstance(batch, Mapping):
            named = {_BY_NAME + name: x for name, x in batch.items()}
        else:
            named = {f"{_BY_PLACE}{place:03}": x for place, x in enumerate(batch)}
        shapes = {_SHAPE + name: torch.tensor([1, *x.shape[1:]]) for name, x in named.items()}
        return shapes | {name: torch.zeros(1, dtype=x.dtype) for name, x in named.items()}

    def examples(self, model: nn.Module, drawn: dict[str, Tensor], seed: int) -> Batch:
        names = sorted(name for name in drawn if not name.startswith(_SHAPE))
        shapes = [drawn.get(_SHAPE + name, torch.zeros(1)).flatten().long().tolist() for name in names]
        values = sum(map(math.prod, shapes))
        if not 0 < values <= _LARGEST_EXAMPLE or any(not shape or min(shape) < 1 for shape in shapes):
            raise FedsketchError(f"the sketch cannot be aimed by made-up examples of {values} values: use fresh")
        count = min(max(_VALUES // values, _FEWEST), _MOST)
        rows = {
            name: _of_kind(seeded(derive(seed, n), count, *shapes[n][1:]), drawn[name].dtype)
            for n, name in enumerate(names)
        }
        return rows | {_NUMBER: torch.arange(count)}

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """A random direction of the outputs, which needs no label. The task's loss serves if they cannot be had."""
        named = {name.removeprefix(_BY_NAME): x for name, x in batch.items() if name.startswith(_BY_NAME)}
        rows = named or tuple(x for name, x in batch.items() if name.startswith(_BY_PLACE))
        with contextlib.suppress(TypeError, AttributeError, FedsketchError):
            outputs = as_rows(predict(model, rows)[0])
            directions = seeded(int(batch[_NUMBER][0]), *outputs.shape).to(outputs)
            return (outputs * directions).sum(1) / outputs.shape[1] ** 0.5
        return self._task.loss(model, rows)


def _of_kind(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Numbers have variance 1, and integers are 0 or 1. Pictures are smooth: a wave's height is as its length."""
    if not dtype.is_floating_point:
        return (x > 0).to(dtype)
    if x.dim() > 2 and min(x.shape[-2:]) >= _LEAST_PICTURE:
        height, width = x.shape[-2:]
        frequencies = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.fftfreq(width))
        x = torch.fft.ifft2(torch.fft.fft2(x) / frequencies.clamp(min=1 / max(height, width))).real
        x = x / x.std()
    return x.to(dtype)
