"""Runs a model so that what a row gets is a function of that row and the model, bit for bit.

The server chooses the weights, and weights that cancel turn rounding into whole logits. So, as in `clipping.strict`,
every pass has one shape, which is checked on made-up rows and weights. If that leaves a doubt, each row runs alone.
"""

import contextlib
import logging
import random as python_random
import weakref
from collections.abc import Callable, Hashable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.clipping import checks, made_up
from fedsketch.clipping.batches import Batch, form_of, mapped, size_of, take, tensors_of
from fedsketch.clipping.isolation import restored
from fedsketch.clipping.padding import in_full_groups
from fedsketch.clipping.parts import Unbatchable
from fedsketch.clipping.ranges import range_checks
from fedsketch.clipping.strict.kernels import Kernels
from fedsketch.clipping.strict.tracing import Exports, PlaceMatters, Tracer, require_own_results, require_same_bits

RowFn = Callable[[nn.Module, Batch], Tensor]  # a matrix with a row for each example

_MOST_VALUES = 2**24  # in the largest result of a pass
_DEALS = 3
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def _generators(device: torch.device) -> str:
    return repr((python_random.getstate(), np.random.get_state(), checks.generator_states(device)))


class RowValues:
    """Applies `function`, which gives `columns` numbers for each row, in passes of at most `most` rows."""

    def __init__(self, function: RowFn, columns: int, most: int = 256) -> None:
        self._function, self._columns, self._most = function, columns, most
        self._shapes: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, tuple[int, Kernels]]]
        self._shapes = weakref.WeakKeyDictionary()

    def __call__(self, model: nn.Module, batch: Batch) -> np.ndarray:
        """A row on which the model fails gets NaN, and only this process's log says so."""
        size, device = size_of(batch), _device_of(model)
        values, failure = np.full((size, self._columns), np.nan), None
        if not size:
            return values
        width, kernels = self.shape_for(model, batch)

        def attempt(group: list[int], count: int) -> np.ndarray:
            rows = mapped(batch, lambda x: x[torch.tensor(group, device=x.device)].to(device).contiguous())
            with restored(model), torch.no_grad(), kernels.products(), range_checks(device):
                return self._function(model, rows).reshape(width, self._columns)[:count].cpu().double().numpy().copy()

        # In a random order, one more row moves at most one other: a second guard, should a place ever matter.
        order = np.random.default_rng().permutation(size).tolist()
        with evaluating(model), kernels.in_use():
            for group, result in in_full_groups(order, width, attempt):
                if isinstance(result, Exception):
                    failure = result
                else:
                    values[group] = result
        if failure is not None:
            _log.error("rows are left out of the evaluation, as the model fails on them", exc_info=failure)
        return values

    def shape_for(self, model: nn.Module, like: Batch) -> tuple[int, Kernels]:
        """The width of every pass, and its kernels. This reads only the form of `like`."""
        state = [*model.parameters(), *model.buffers()]
        # The checks make up all floating-point values, so their verdict depends on the other ones alone.
        fixed = tuple((x.shape, x.is_floating_point() or x.cpu().numpy().tobytes()) for x in state)
        key, shapes = (form_of(like), fixed), self._shapes.setdefault(model, {})
        if key not in shapes:
            try:
                with evaluating(model):
                    shapes[key] = self._vet(model, mapped(take(like, slice(0)), lambda x: x.to(_device_of(model))))
            except Exception as error:
                _log.warning("each held-out row gets a pass of its own, which is correct but slow: %s", error)
                shapes[key] = 1, Kernels(torch.get_num_threads())
        return shapes[key]

    def _vet(self, model: nn.Module, like: Batch) -> tuple[int, Kernels]:
        random, device = torch.Generator().manual_seed(0), _device_of(model)
        with checks.same_draws(device), made_up.weights(model, self._function, like, random):
            few, _ = self._trace(model, made_up.examples_like(like, 3, random))
            fitting = min(self._most, int(_MOST_VALUES / max(size for _, size in few.sizes)))
            width = 1 << max(fitting, 1).bit_length() - 1
            if width == 1:
                return 1, Kernels(torch.get_num_threads())
            rows = made_up.examples_like(like, 2 * width, random)
            require_own_results(*(self._trace(model, take(rows, list(range(n))))[0] for n in (width + 1, width)))
            for kernels in Kernels.choices(device):
                with contextlib.suppress(PlaceMatters), kernels.in_use(), kernels.products():
                    first, values = self._deal(model, rows, random)
                    for _ in range(_DEALS - 1):
                        second, again = self._deal(model, rows, random)
                        require_same_bits(first, second)
                        if not torch.equal(values, again):
                            raise PlaceMatters
                    return width, kernels
        raise Unbatchable("a row's outputs depend on its place in the batch, or on the others")

    def _deal(self, model: nn.Module, rows: Batch, random: torch.Generator) -> tuple[tuple[Tracer, Tracer], Tensor]:
        """Deals the rows to two passes at random. Their values come back in the rows' order."""
        order = torch.randperm(size_of(rows), generator=random, device="cpu")
        (first, a), (second, b) = (self._trace(model, take(rows, half)) for half in order.chunk(2))
        if first.uneven:
            raise PlaceMatters
        return (first, second), torch.cat([a, b]).cpu()[order.argsort()]

    def _trace(self, model: nn.Module, rows: Batch) -> tuple[Tracer, Tensor]:
        draws = _generators(_device_of(model))
        with restored(model) as keeps_state, torch.no_grad():
            weights = [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]
            tracer = Tracer(tensors_of(rows), weights)
            with tracer, Exports(tracer):
                values = self._function(model, rows).reshape(size_of(rows), self._columns)
            if keeps_state():
                raise Unbatchable("the model keeps state from one call to the next")
        if tracer.doubt or _generators(_device_of(model)) != draws:
            raise Unbatchable(tracer.doubt or "the model draws random numbers even in eval mode")
        if not values.isfinite().all():
            raise Unbatchable("the outputs are not finite on made-up rows, so they cannot be checked")
        return tracer, values.clone()
