"""Watches a forward pass, function by function, and taps each use of a trainable parameter.

A rule runs its function on detached parameters, so autograd never forms their gradients, and turns
the function's input and output gradient into terms. A use that no rule takes keeps its edge to the
real parameter. `backward` finds that edge and gives up, so no use can be missed in silence.
"""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError

from fedsketch.clipping.axes import Axes, AxisGuesses
from fedsketch.clipping.owners import Owners
from fedsketch.clipping.parts import Terms, Unbatchable, real_parts
from fedsketch.clipping.recomputation import Function, not_recomputed, saving_hook, wrap_second_run
from fedsketch.clipping.weights import Weights, tensors_among
from fedsketch.sketch.factored import Part, fold_each

Rule = Callable[..., Any]
Receiver = Callable[["Site", Tensor, Sequence[Tensor]], None]
Hooks = Callable[["Recorder"], contextlib.AbstractContextManager]  # applies the rules that belong to modules
RULES: dict[Callable[..., Any], Rule] = {}
_WITHOUT_GRAD: set[Callable[..., Any]] = set()  # the functions whose rules also apply under `no_grad`


def rule(*functions: Callable[..., Any], without_grad: bool = False) -> Callable[[Rule], Rule]:
    """Registers `rule(recorder, func, *args, **kwargs)` for torch functions. It may return NotImplemented."""

    def register(handler: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, handler))
        _WITHOUT_GRAD.update(functions if without_grad else ())
        return handler

    return register


class Site(NamedTuple):
    number: int  # its place in the trace
    name: str
    terms: Callable[..., Terms]  # called with the output gradient, then the saved tensors


class _Wiring(NamedTuple):
    receivers: list[Receiver]
    site: Site
    axis: int
    by_example: Callable[[Tensor], Tensor] | None  # for rows that do not lie in the order of the batch
    kept: list[Tensor | None]  # for each saved tensor: itself, or None if autograd holds it


class _Tap(torch.autograd.Function):
    """The identity, with no copy. Unlike a tensor hook it survives an in-place change to a view."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, anchor: Tensor, wiring: _Wiring, *saved: Tensor) -> Tensor:
        ctx.wiring = wiring
        ctx.save_for_backward(*saved)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        receivers, site, axis, by_example, kept = ctx.wiring
        if not receivers:
            raise Unbatchable("the loss takes gradients itself")
        held = iter(ctx.saved_tensors)
        tensors = [gradient, *(next(held) if x is None else x for x in kept)]
        tensors = [x.transpose(0, axis) for x in tensors] if axis else tensors
        first, *saved = map(by_example, tensors) if by_example else tensors
        receivers[0](site, first, saved)
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class _Seed(torch.autograd.Function):
    """A scalar whose gradient at `losses` is `weights`. Handing those to autograd itself would import SymPy."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, weights: Tensor) -> Tensor:
        ctx.weights = weights
        return torch.zeros((), device=losses.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.weights, None


class Recorder(TorchFunctionMode):
    """For one pass of `size` examples. With `owners`, each row is followed; without, its place tells its example."""

    def __init__(
        self, weights: Weights, size: int, axes: Axes, hooks: Hooks, functional: Any, owners: Owners | None = None
    ) -> None:
        super().__init__()
        self.functional = functional  # `torch.nn.functional`, or `quicker`
        self.weights, self.parts, self.size, self.owners = weights, weights.parts, size, owners
        self.guesses = AxisGuesses(size, axes)
        self.uses: Counter[Part] = Counter()
        self.trace: list[tuple[object, ...]] = []  # passes with one trace share one check of their batch axes
        self.row_counts: list[int] = []  # at the sites that have several rows for each example
        self.singled_out: list[int] = []  # the rows of what may be the batch that are taken by their number
        self.pieces: dict[int, tuple[weakref.ref, int]] = {}  # by id: such rows, taken apart, and their numbers
        self.unequal: list[Hashable] = []  # the sizes of runs of rows that are not one equal share for each example
        # The lengths of runs of rows that are joined, picked or reduced. They are read only after the pass.
        self.shares: list[Callable[[], list[int]]] = []
        self.inputs: list[tuple[str, Tensor]] | None = None  # filled only for that check
        self.reorderings: list[tuple[Tensor, Tensor]] = []  # an index, and whether it moves any example
        self.packings: list[tuple[Tensor, Tensor]] = []  # the sorting and unsorting of each packed sequence
        self.counting: object = None  # the one hook on saved tensors that is ours
        self._recomputed: Counter[object] = Counter()  # while counting, the values that each checkpoint computes
        self._hooks = hooks
        self._choices: list[int | None] = []  # of axes, which a checkpoint's second run repeats
        self._saving: object = None  # the hook on saved tensors, as last seen
        self._in_checkpoint = False
        self._receivers: list[Receiver] = []  # taps hold this and not the recorder, which would make a cycle
        self._anchor = torch.zeros(0, requires_grad=True, device=next(iter(weights.parameters.values())).device)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """`owners` lies below the rules, so that it also sees the functions that they call."""
        with self._hooks(self), self.owners or contextlib.nullcontext(), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        self._look_for_checkpoint()
        if not torch.is_grad_enabled() and func not in _WITHOUT_GRAD:
            return func(*args, **kwargs)
        if self.pieces:
            self._note_pieces(tensors_among((*args, *kwargs.values())))
        handler = RULES.get(func)
        result = handler(self, func, *args, **kwargs) if handler and kwargs.get("out") is None else NotImplemented
        if result is NotImplemented:
            inputs = self.weights.behind(func, args, kwargs)
            if not inputs:
                result = func(*args, **kwargs)
            else:
                with not_recomputed() if self._in_checkpoint else contextlib.nullcontext():
                    result = func(*args, **kwargs)
                self.weights.follow(func, inputs, result)
            if handler and isinstance(result, Tensor) and result.requires_grad and not result.numel():
                return result.detach()  # as from an expert with no rows: there is no gradient to lose
        if self.counting and self._in_checkpoint and isinstance(result, Tensor) and not result._is_view():
            self._recomputed[self._saving] += result.numel()
        return result

    def _note_pieces(self, tensors: Iterator[Tensor]) -> None:
        for x in tensors:
            if (piece := self.pieces.get(id(x))) and piece[0]() is x:
                self.singled_out.append(piece[1])

    def order_taken(self) -> Hashable:
        """In which rows were singled out, and the sizes of unequal shares whose total could pass for equal ones.

        Loops that treat the whole batch alike give their number, which is the same at any size.
        """
        runs = [(row, len(list(run))) for row, run in itertools.groupby(self.singled_out)]
        even = [(row, times) for _, times in runs[:: self.size] for row in range(self.size)]
        unequal = self.unequal.copy()
        for lengths in (read() for read in self.shares):
            if (total := sum(lengths)) % self.size == 0 and any(x * self.size != total for x in lengths):
                unequal += [Fraction(x, total or 1) for x in lengths]
        return len(runs) // self.size if runs == even and not unequal else (*runs, *unequal)

    def _look_for_checkpoint(self) -> None:
        hook = saving_hook()
        if hook is not self._saving:
            self._saving = hook
            self._in_checkpoint = hook is not None and wrap_second_run(hook, self._under_the_rules)

    def _under_the_rules(self, region: Function) -> Function:
        """The result holds no recorder, since the graph will hold it."""
        weights, size, hooks, functional = self.weights, self.size, self._hooks, self.functional
        choices, first = self._choices, len(self._choices)

        def second_run(*args: Any) -> None:
            args, earlier = tuple(map(weights.original, args)), itertools.islice(choices, first, None)
            with _SecondRun(weights.branch(), size, hooks, functional, earlier).watching():
                region(*args)

        return second_run

    def most_recomputed(self) -> int:
        """A bound on the values that a checkpoint's second run holds for each example. Known only while counting."""
        return max(self._recomputed.values(), default=0) // self.size

    def constant(self, tensor: Any) -> Any:
        return tensor.detach() if self.parts(tensor) else tensor

    def folded(self, parts: list[Part], x: Tensor, axis: int, dim: int, groups: int = 1) -> list[Tensor]:
        """As each of a weight's parts folds it, for a layer's input that goes to `tap` and nowhere else."""
        return fold_each(parts, x, axis) if dim == -1 else [part.fold(x, axis, dim, groups) for part in parts]

    def batch_axis(self, x: Tensor, features: int, parts: list[Part], second: bool = False) -> int | None:
        """The axis of a layer's input that runs over the examples; None if there are no `parts`, or no such axis.

        The first axis may hold several rows for each example. With `second`, time may come first.
        `features` is how many axes the layer itself needs.
        """
        leading = range(x.dim() - features)
        if not parts or not x.numel() or self.parts(x) or not leading:
            return None
        return self.choose_axis(x, parts, leading, leading[: 1 + second], [0])

    def choose_axis(
        self, x: Tensor, parts: list[Part], allowed: Sequence[int], exact: Sequence[int], grouped: Sequence[int]
    ) -> int | None:
        """One of the `allowed` axes of `x`. Where its rows are not followed, see `AxisGuesses.choose`."""
        name = parts[0].block.name
        rows = self.owners.at_layer(x, name) if self.owners else None
        if rows is None:
            axis = self.guesses.choose(name, x, exact, grouped)
        else:
            axis = next((axis for axis in allowed if rows.axis in (axis, None)), None)
        self._choices.append(axis)
        return axis

    def tap(
        self,
        out: Tensor,
        x: Tensor | None,
        parts: list[Part],
        terms: Callable[..., Terms],
        *saved: Tensor,
        axis: int = 0,
    ) -> Tensor:
        """Returns `out`. Its gradient and `saved` go to `terms`, batch axis first, for one term for each part.

        `x` is the input whose rows must belong to the same examples as those of `out` and `saved`. There are
        equally many rows for each example when they reach `terms`, but some may be zeros that only fill up.
        """
        self._look_for_checkpoint()
        if not self._in_checkpoint and self._saving not in (None, self.counting):
            raise Unbatchable("the model recomputes or moves its activations other than by a plain checkpoint")
        if torch._C._functorch.maybe_current_level() is not None:
            raise Unbatchable("the model uses a transform from torch.func")
        name = parts[0].block.name
        self.uses.update(real_parts(parts))
        self.trace.append((name, out.dim(), axis, out.shape[axis] == self.size))
        if out.shape[axis] != self.size:
            self.row_counts.append(out.shape[axis])
        if self.inputs is not None and x is not None:
            self.inputs.append((name, x.detach().transpose(0, axis).reshape(self.size, -1)[[0, -1]]))
        by_example = self.owners.tapped(out, x, axis, name) if self.owners else None
        # What is smaller than the input is worth keeping. A checkpoint then need not run its last layer again.
        least = x.numel() if self._in_checkpoint and x is not None else 0
        kept = [t.detach() if t.numel() < least else None for t in saved]
        wiring = _Wiring(self._receivers, Site(len(self.trace) - 1, name, terms), axis, by_example, kept)
        return _Tap.apply(out, self._anchor, wiring, *(t.detach() for t in saved if t.numel() >= least))

    def backward(self, losses: Tensor, weights: Tensor, receive: Receiver, again: bool) -> None:
        """Sends each site's output gradient to `receive`. With `again`, the graph is kept."""
        packed = {id(index) for pair in self.packings for index in pair}
        moves = [moved for index, moved in self.reorderings if id(index) not in packed]
        if moves and bool(torch.stack([moved.to(losses.device) for moved in moves]).any()):
            raise Unbatchable("the model selects or reorders along the batch axis")
        if self.owners:
            self.owners.require_followed(losses)
        if not losses.requires_grad:
            return
        self._receivers.append(receive)
        parameters = self.weights.parameters
        try:
            with torch.enable_grad():
                total = _Seed.apply(losses, weights)
            inputs = [self._anchor, *parameters.values()]
            _, *loose = torch.autograd.grad(total, inputs, retain_graph=again, allow_unused=True)
        except CheckpointError as error:
            raise Unbatchable("a checkpoint's second run differs from its first") from error
        finally:
            self._receivers.clear()
        for name, gradient in zip(parameters, loose, strict=True):
            if gradient is not None:
                raise Unbatchable(f"no rule covers a use of {name!r}")


class _SecondRun(Recorder):
    """Runs a checkpoint's region as the first run did, only for the tensors that it saves."""

    def __init__(
        self, weights: Weights, size: int, hooks: Hooks, functional: Any, choices: Iterator[int | None]
    ) -> None:
        super().__init__(weights, size, {}, hooks, functional)
        self._earlier, self._in_checkpoint = choices, True

    def _look_for_checkpoint(self) -> None:
        pass

    def folded(self, parts: list[Part], x: Tensor, axis: int, dim: int, groups: int = 1) -> list[Tensor]:
        """The first run has kept its folds."""
        return [x.new_empty(0) if part.hashes[axis] else part.fold(x, axis, dim, groups) for part in parts]

    def choose_axis(self, *_: Any, **__: Any) -> int | None:
        return next(self._earlier, None)


def as_multiplied(x: Tensor) -> Tensor:
    """A product's input as autocast would cast it. That copy is what the gradient is made of."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype == torch.float32:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x
