"""Users' metrics. Each kind becomes an accumulator, which takes the test set in batches and gives one number."""

import contextlib
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.problem.outputs import OutputFn, apart, as_rows, bytes_in, joined

_MOST_HELD_BYTES = 2**29  # of outputs and targets that wait for a function of the whole test set
_LEAST_HELD_ROWS = 1000  # a test set of this size is held whatever it takes


@runtime_checkable
class Accumulator(Protocol):
    """The interface of torchmetrics' classes."""

    def reset(self) -> Any: ...

    def update(self, outputs: Any, targets: Tensor, /) -> Any: ...

    def compute(self) -> Any: ...


Metric = OutputFn | Accumulator


def checked(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    """Also takes a torchmetrics `MetricCollection`, which has `items` and is no mapping."""
    if not hasattr(metrics, "items") or not all(
        isinstance(name, str) and not isinstance(metric, type) and (callable(metric) or isinstance(metric, Accumulator))
        for name, metric in metrics.items()
    ):
        raise FedsketchError(
            "metrics must be a dict from names to functions of (outputs, targets), or to objects with update, compute "
            "and reset"
        )
    return {name: _in_our_order(metric) for name, metric in metrics.items()}


def _in_our_order(metric: Any) -> Metric:
    """Scikit-learn's functions take the targets first, and some give a wrong number if they come second."""
    function = metric.func if isinstance(metric, partial) else metric
    if not str(getattr(function, "__module__", "")).startswith("sklearn.metrics"):
        return metric
    return lambda outputs, targets: metric(targets.cpu().numpy(), outputs.detach().cpu().numpy())


def _as_numbers(name: str, result: Any) -> Tensor:
    try:
        return torch.as_tensor(result, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FedsketchError(f"metric {name!r} must give numbers, not a {type(result).__name__}") from error


def for_each_example(name: str, function: OutputFn, outputs: Any, targets: Tensor) -> Tensor:
    """If the function gives one number, every example gets that."""
    values = _as_numbers(name, function(outputs, targets))
    crossed = values.shape == (len(targets),) * 2 != getattr(outputs, "shape", values.shape)  # by broadcasting
    if crossed or (values.dim() and len(values) != len(targets)):
        raise FedsketchError(
            f"metric {name!r} must give one number, or one for each example, not {tuple(values.shape)}"
        )
    return as_rows(values).mean(1) if values.dim() else values.expand(len(targets))


def result_of(name: str, accumulator: Accumulator) -> float:
    values = _as_numbers(name, accumulator.compute())
    if values.numel() != 1:
        raise FedsketchError(f"metric {name!r} must compute one number, not {tuple(values.shape)}")
    return float(values)


class _Mean:
    """Calls a function on each batch, and averages over the examples."""

    def __init__(self, name: str, function: OutputFn) -> None:
        self._name, self._function = name, function
        self.reset()

    def reset(self) -> None:
        self._mean, self.rows = 0.0, 0

    def update(self, outputs: Any, targets: Tensor) -> None:
        values = for_each_example(self._name, self._function, outputs, targets)
        earlier, self.rows = self.rows, self.rows + len(values)
        self._mean = self._mean * (earlier / self.rows) + float(values.mean()) * (len(values) / self.rows)

    def compute(self) -> float:
        return self._mean


class _WholeSet:
    """Holds the batches, and calls a function once on them all. If they are too large, it averages over parts."""

    def __init__(self, name: str, function: OutputFn) -> None:
        self._name, self._parts = name, _Mean(name, function)
        self.reset()

    def reset(self) -> None:
        self._parts.reset()
        self._held: list[tuple[Any, Tensor]] = []
        self._rows = self._bytes = 0

    def update(self, outputs: Any, targets: Tensor) -> None:
        size = bytes_in((outputs, targets))
        if self._rows >= _LEAST_HELD_ROWS and self._bytes + size > _MOST_HELD_BYTES:
            self._score_held()
        if len(targets) == 1:  # the model may have squeezed it
            (outputs,) = apart(outputs, 1)
        self._held.append((joined([outputs]), targets))  # a copy, since a view may keep a far larger tensor alive
        self._rows, self._bytes = self._rows + len(targets), self._bytes + size

    def _score_held(self) -> None:
        outputs, targets = joined(self._held)
        self._held, self._rows, self._bytes = [], 0, 0
        self._parts.update(outputs, targets)

    def compute(self) -> float:
        if self._parts.rows:
            warnings.warn(
                f"the model's outputs on the test set are too large to hold, so metric {self._name!r} is averaged "
                "over parts of it. That is right only for a mean: give any other metric as an object with update, "
                "compute and reset",
                stacklevel=1,
            )
        self._score_held()
        return self._parts.compute()


def accumulator_for(name: str, metric: Any, outputs: Any, targets: Tensor) -> Accumulator:
    """An empty one. `outputs` and `targets` are of a few examples, on which a function shows which kind it is."""
    if isinstance(metric, Accumulator):
        if isinstance(metric, torch.nn.Module):
            metric.to(targets.device)
        metric.reset()
        return metric
    # A function of the whole set may fail on so few, as AUROC does on one class. A real fault shows again later.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        if _as_numbers(name, metric(outputs, targets)).dim():
            return _Mean(name, metric)
    return _WholeSet(name, metric)
