"""A task's `score` that has users' metrics of (outputs, targets), some of which need the whole test set."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, mapped, size_of, take
from fedsketch.problem.metrics import Metric, accumulator_for, checked, for_each_example, result_of
from fedsketch.problem.outputs import bytes_in, predict

Score = Callable[[nn.Module, Batch], dict[str, Tensor]]  # each metric, for each example

MOST_ROWS = 1000  # in a pass
_MOST_BYTES = 2**27  # of a pass's outputs: a language model's logits take megabytes for each example
_TRIAL_ROWS = 4


def rows_for(model: nn.Module, data: Batch, start: int, count: int) -> Batch:
    """On the model's device."""
    device = next(model.parameters()).device
    return mapped(take(data, slice(start, start + count)), lambda x: x.to(device))


def mean_of(batches: list[Tensor]) -> float:
    return float(torch.cat(batches).double().mean())


@dataclass(frozen=True, eq=False)
class Scorer:
    """A metric replaces one of the task's own scores that has its name."""

    own_scores: Callable[[nn.Module, Batch, Any, Tensor], dict[str, Tensor]]  # of (model, batch, outputs, targets)
    metrics: Mapping[str, Metric]

    def __call__(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """The scores of one batch, for each example."""
        outputs, targets = predict(model, batch)
        functions = {name: metric for name, metric in self.metrics.items() if callable(metric)}
        scores = {name: for_each_example(name, each, outputs, targets).float() for name, each in functions.items()}
        own = self.own_scores(model, batch, outputs, targets)
        return scores | {name: values for name, values in own.items() if name not in scores}

    def over(self, model: nn.Module, data: Batch) -> dict[str, float]:
        """The scores of a whole test set."""
        outputs, targets = predict(model, rows_for(model, data, 0, _TRIAL_ROWS))
        step = max(_TRIAL_ROWS, min(MOST_ROWS, _MOST_BYTES * len(targets) // max(bytes_in(outputs), 1)))
        accumulators = {name: accumulator_for(name, each, outputs, targets) for name, each in self.metrics.items()}
        own = defaultdict(list)
        for start in range(0, size_of(data), step):
            batch = rows_for(model, data, start, step)
            outputs, targets = predict(model, batch)
            for accumulator in accumulators.values():
                accumulator.update(outputs, targets)
            for name, values in self.own_scores(model, batch, outputs, targets).items():
                own[name].append(values)
        scores = {name: result_of(name, accumulator) for name, accumulator in accumulators.items()}
        return scores | {name: mean_of(batches) for name, batches in own.items() if name not in scores}


def with_metrics(score: Score, metrics: Mapping[str, Metric]) -> Scorer:
    """Any task's `score`, with further metrics."""
    if isinstance(score, Scorer):
        return replace(score, metrics={**score.metrics, **checked(metrics)})
    return Scorer(lambda model, batch, outputs, targets: score(model, batch), checked(metrics))
