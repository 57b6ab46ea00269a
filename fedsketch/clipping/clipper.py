"""The public clipper."""

import itertools
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor, nn

from fedsketch.clipping import modes
from fedsketch.clipping.batches import Batch, LossFn, size_of
from fedsketch.clipping.bounds import Bounds, MaxNorm
from fedsketch.clipping.eager import never_compiled
from fedsketch.clipping.model import layout_of
from fedsketch.clipping.passes import Pass
from fedsketch.clipping.runner import Runner
from fedsketch.clipping.terms import Term
from fedsketch.clipping.units import UnitOrder, UnitStream
from fedsketch.errors import FedsketchError
from fedsketch.sketch.factored import FactoredSketch, Part
from fedsketch.sketch.layout import Folding, plan_layout

_ALIASES = {"elegant": "fused"}


class Clipped:
    """One batch, clipped.

    `table` is the flat sum of the clipped examples, as it would be sent. `norms` holds the norm of each
    example's own table before clipping; they are private data that no noise covers.
    """

    def __init__(self, norms: Tensor, table: Tensor, sketch: FactoredSketch) -> None:
        self.norms = norms
        self.table = table
        self._sketch = sketch

    def grads(self) -> dict[str, Tensor]:
        """`table` unsketched, by parameter name. At compression 1 this is the clipped sum itself."""
        return self._sketch.unsketch(self.table)


class Clipper:
    """Sums a batch's per-example gradients, each sketched and then clipped to `max_norm`.

    Adding or removing an example moves `table` by at most `max_norm`, whatever the hash, because what is
    clipped is the example's own table. An example whose loss or norm is not finite adds zero. The model,
    its `.grad` fields and its hooks are left as they were found.

    Args:
        model: its trainable parameters are fixed here.
        loss_fn: `loss_fn(model, batch)` returns one loss for each example.
        max_norm: the bound; `math.inf` clips nothing. For per-layer clipping, a bound for each trainable
            parameter in order, or a dict from the names of modules or parameters to bounds. An example
            then moves the table by at most the root of the sum of their squares.
        mode: `auto`, `fused` (or `elegant`), `reweight` or `naive`. All give the same result.
        compression: `table` has at least this many times fewer values than the trainable parameters.
        rows: independent hashes that share the table.
        whole: names of parameters that are not sketched.
        microbatch: the most examples in one pass. By default it is chosen to bound the memory.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        max_norm: MaxNorm,
        mode: str = "auto",
        compression: float = 1,
        *,
        rows: int = 1,
        whole: Collection[str] = (),
        microbatch: int | None = None,
    ) -> None:
        self._mode = _ALIASES.get(mode, mode)
        if self._mode not in modes.FORMS:
            raise FedsketchError(f"mode must be one of {', '.join([*modes.FORMS, *_ALIASES])}, not {mode!r}")
        if microbatch is not None and microbatch < 1:
            raise FedsketchError(f"microbatch must be at least 1, not {microbatch}")
        self._runner = Runner(model, loss_fn, microbatch)
        self._bounds = Bounds(max_norm, list(self._runner.parameters))
        self._seed, self._sketch = 0, FactoredSketch(layout_of(model, compression, rows, whole), 0)

    def _with_folding(self, folding: Folding) -> Self:
        """For a run, whose method may have aimed the sketch."""
        self._seed, self._sketch = 0, FactoredSketch(layout_of(self._runner.model, *folding), 0)
        return self

    def _zeros(self, *shape: int) -> Tensor:
        double = any(p.dtype == torch.float64 for p in self._runner.parameters.values())
        return torch.zeros(shape, dtype=torch.float64 if double else torch.float32, device=self._runner.device)

    def _use_hash(self, seed: int) -> None:
        if seed != self._seed:
            self._seed, self._sketch = seed, FactoredSketch(self._sketch.layout, int(seed))

    @never_compiled
    def __call__(self, batch: Batch, seed: int = 0) -> Clipped:
        """`batch` is a tuple or dict of tensors, and `seed` picks the hash."""
        self._use_hash(seed)
        table = self._zeros(self._sketch.layout.cells)
        norms = [table[:0]]

        def add(examples: Pass) -> None:
            norms.append(modes.add_clipped(examples, table, self._bounds, self._mode))

        self._runner.run(batch, self._sketch, add, partial(modes.values_held, mode=self._mode))
        return Clipped(torch.cat(norms), table, self._sketch)

    @never_compiled
    def _by_client(self, batch: Batch, sizes: Sequence[int], seed: int) -> list[Clipped]:
        """As a call for each client, in shared passes. `batch` has `sizes[0]` rows of the first, and so on."""
        self._use_hash(seed)
        tables, ends = self._zeros(len(sizes), self._sketch.layout.cells), list(itertools.accumulate(sizes))
        norms, done = [tables[0, :0]], 0

        def add(examples: Pass) -> None:
            nonlocal done
            count = len(examples.losses)
            spans = (
                slice(max(end - size - done, 0), min(end - done, count)) for size, end in zip(sizes, ends, strict=True)
            )
            shares = [(rows, table) for rows, table in zip(spans, tables, strict=True) if rows.start < rows.stop]
            norms.append(modes.add_clipped_shares(examples, shares, self._bounds, self._mode))
            done += count

        self._runner.run(batch, self._sketch, add, partial(modes.values_held, mode=self._mode))
        return [Clipped(*own, self._sketch) for own in zip(torch.cat(norms).split(list(sizes)), tables, strict=True)]

    @never_compiled
    def by_unit(self, batch: Batch, units: Tensor, seed: int = 0) -> Clipped:
        """Private. As a call, but the rows of a unit are summed and then clipped as one, and `norms` is by unit.

        `units` holds each row's unit as int64, numbered from 0 with no gaps, and the rows may come in any order. A unit
        adds zero if the loss or the gradient of any of its rows is not finite.
        """
        self._use_hash(seed)
        order, table = UnitOrder(units, size_of(batch)), self._zeros(self._sketch.layout.cells)
        stream = UnitStream(order, table, self._bounds, self._mode)
        self._runner.run(batch, self._sketch, stream.add, partial(modes.values_held, mode=stream.mode), order.rows)
        return Clipped(stream.norms(), table, self._sketch)

    @cached_property
    def _unsketched(self) -> FactoredSketch:
        shapes = {name: p.shape for name, p in self._runner.parameters.items()}
        return FactoredSketch(plan_layout(shapes, {}, 1, 1), 0)

    @never_compiled
    def per_example_grads(self, batch: Batch) -> dict[str, Tensor]:
        """Each parameter's gradients, neither sketched nor clipped, with a first axis for the examples."""
        size, done = size_of(batch), 0
        grads = {name: self._zeros(size, *p.shape) for name, p in self._runner.parameters.items()}

        def store(examples: Pass) -> None:
            nonlocal done
            rows, found = slice(done, done + len(examples.losses)), dict[Part, Term]()
            modes.settle(examples, "naive", found.__setitem__)
            for part, term in found.items():
                grads[part.block.name][rows] = term.formed().values.view(-1, *part.block.shape)
            done = rows.stop

        self._runner.run(batch, self._unsketched, store, partial(modes.values_held, mode="naive"))
        return grads
