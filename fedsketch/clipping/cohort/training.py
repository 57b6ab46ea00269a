"""Turns a stream of clients into a stream of tables."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn, size_of
from fedsketch.clipping.cohort.alone import train_alone
from fedsketch.clipping.cohort.schedule import Schedule
from fedsketch.clipping.model import refuse_mixing_modules, trainable
from fedsketch.sketch.factored import FactoredSketch


class LocalTraining:
    def __init__(
        self, model: nn.Module, loss_fn: LossFn, steps: int, batch_size: int | None, microbatch: int | None = None
    ) -> None:
        refuse_mixing_modules(model)
        self._model, self._loss_fn, self._schedule = model, loss_fn, Schedule(steps, batch_size, microbatch or 1024)

    def tables(self, clients: Iterable[tuple[int, Batch]], lr: float, sketch: FactoredSketch) -> Iterator[Tensor]:
        device = next(iter(trainable(self._model).values())).device
        for seed, data in clients:
            if size_of(data) == 0:
                yield torch.zeros(1, sketch.layout.cells, device=device)
            else:
                totals = train_alone(self._model, self._loss_fn, self._schedule, seed, data, lr)
                yield sketch.sketch(totals)[None].float() / self._schedule.steps
