"""Measures the second moments of a model's gradients, on public examples, for an aimed sketch.

A weight's gradient is a sum of products l r^T. Its moments are the sums of |r|² l l^T and of |l|² r r^T. They are never
formed: one sweep over the examples finds where they are large, and a second measures them there.
"""

import math
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedsketch import kernels
from fedsketch.clipping import checks
from fedsketch.clipping.batches import Batch, LossFn, size_of, take, telling_size
from fedsketch.clipping.model import layout_of
from fedsketch.clipping.parts import Unbatchable
from fedsketch.clipping.passes import Passes, recorded_pass
from fedsketch.clipping.terms import Lookup, Outer, Term
from fedsketch.clipping.windows import as_precise_as_matmul
from fedsketch.errors import FedsketchError
from fedsketch.sketch.aim import Aim
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.sketch.spectrum import Spectrum, seeded

_MICROBATCH = 16
_RIDGE = 0.05  # the share of a moment that is spread over all directions, for what the examples have not shown
_FLOOR = 1e-3  # of the median parameter's energy for each value: less is taken for rounding, and is not magnified


class _Sweep:
    """For one parameter: each axis' moment times the columns that are `tried`, and the moments' common trace."""

    def __init__(self, shape: tuple[int, ...], tried: list[Tensor]) -> None:
        self.shape, self.tried = shape, tried
        self.products, self.trace = [torch.zeros_like(x) for x in tried], tried[0].new_zeros((), dtype=torch.float64)

    def add(self, term: Term) -> None:
        if isinstance(term, Lookup) and len(self.shape) == 2:
            ids, rows = (x.flatten(0, 1) for x in term.placed())
            squares = rows.float().square().sum(1, keepdim=True)
            self.products[0].index_add_(0, ids, self.tried[0][ids] * squares)
            self._add_rows(1, rows.float())
        elif isinstance(term, Outer) and (term.height, term.width) == self.shape:
            left, right = (x.flatten(0, 1).float() for x in (term.left, term.right))
            lefts, rights = (torch.linalg.vector_norm(x, dim=1, keepdim=True).square() for x in (left, right))
            self._add_rows(0, left, rights)
            self._add_rows(1, right, lefts)
            squares = lefts * rights
        else:
            gradients = term.formed().values.float().view(term.size, *self.shape)
            for axis in range(len(self.tried)):
                self._add_rows(axis, gradients.movedim(axis + 1, -1).flatten(0, -2))
            squares = gradients.square()
        self.trace += squares.sum()

    def _add_rows(self, axis: int, rows: Tensor, weights: Tensor | float = 1.0) -> None:
        self.products[axis].addmm_(rows.T, rows @ self.tried[axis] * weights)

    def narrowed(self, floor: float) -> "_Sweep":
        """The next sweep, which tries the directions in which this one found most."""
        total = float(self.trace) + floor
        pairs = zip(self.products, self.tried, strict=True)
        found = [products.double() / total + tried * (_RIDGE / len(tried)) for products, tried in pairs]
        return _Sweep(self.shape, [torch.linalg.qr(x).Q.float().contiguous() for x in found])

    def aim(self, floor: float, examples: int) -> Aim:
        trace = float(self.trace)
        total = trace + floor
        ridge = (_RIDGE * trace + floor) / total
        spectra = tuple(
            Spectrum.from_products(tried, products.double() / total, trace / total, ridge / len(tried))
            for tried, products in zip(self.tried, self.products, strict=True)
        )
        return Aim(spectra, total / examples / math.prod(self.shape[2:]))


@torch.enable_grad()
def measure(model: nn.Module, loss: LossFn, examples: Batch, directions: int, seed: int) -> dict[str, Aim]:
    """By parameter, with up to this many `directions` for each axis. The model is left as it was."""
    passes, plain = Passes(model, loss), FactoredSketch(layout_of(model, 1, 1), 0)
    shapes = {block.name: block.shape or (1,) for block in plain.layout.blocks if block.cells}

    def first_sweeps() -> dict[str, _Sweep]:
        return {name: _Sweep(shape, list(tried(n, shape))) for n, (name, shape) in enumerate(shapes.items())}

    def tried(number: int, shape: tuple[int, ...]) -> Iterator[Tensor]:
        for axis, size in enumerate(shape[:2]):
            columns = seeded(kernels.derive(seed, number, axis), size, directions) if directions < size else None
            yield (torch.eye(size) if columns is None else columns).to(passes.device)

    def run(sweeps: dict[str, _Sweep], together: bool) -> dict[str, _Sweep]:
        step = _MICROBATCH if together else 1
        for start in range(0, size_of(examples), step):
            batch = take(examples, slice(start, start + step))
            found = recorded_pass(*passes.record(batch, plain)) if together else passes.alone(batch, plain)
            found.backward(lambda part, term: sweeps[part.block.name].add(term) if term.cells else None, False)
        return sweeps

    full_precision = torch.autocast(passes.device.type, enabled=False)
    with checks.same_draws(passes.device), checks.evaluating(model), as_precise_as_matmul(), full_precision:
        try:
            passes.learn_axes(take(examples, slice(telling_size(examples))), plain)
            sweeps, together = run(first_sweeps(), True), True
        except Unbatchable:
            sweeps, together = run(first_sweeps(), False), False
        floors = _floors(sweeps)
        sweeps = run({name: sweep.narrowed(floors[name]) for name, sweep in sweeps.items()}, together)
    return {name: sweep.aim(floors[name], size_of(examples)) for name, sweep in sweeps.items()}


def _floors(sweeps: dict[str, _Sweep]) -> dict[str, float]:
    each = [float(sweep.trace) / math.prod(sweep.shape) for sweep in sweeps.values()]
    if not all(map(math.isfinite, each)) or not any(each):
        raise FedsketchError("the sketch cannot be aimed, as the model's gradients are zero or not finite: use fresh")
    usual = statistics.median(x for x in each if x)
    return {name: _FLOOR * usual * math.prod(sweep.shape) for name, sweep in sweeps.items()}
