"""Watches a forward pass, function by function, and taps each use of a trainable parameter.

A rule runs its function on detached parameters, so autograd never forms their gradients, and turns
the function's input and output gradient into terms. A use that no rule takes keeps its edge to the
real parameter. `backward` finds that edge and gives up, so no use can be missed in silence.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedsketch.clipping.parts import Derived, Terms, Unbatchable, pull_by_autograd, real_parts
from fedsketch.sketch.factored import FactoredSketch, Part

Rule = Callable[..., Any]
Receiver = Callable[["Site", Tensor, Sequence[Tensor]], None]
Axes = dict[tuple[str, int], int | None]  # the batch axis at each numbered use of a parameter
RULES: dict[Callable[..., Any], Rule] = {}
_LIKE = (Tensor.type_as, Tensor.to, Tensor.view_as, Tensor.reshape_as)  # their second tensor gives only a form
_TRANSPOSES = (Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__, Tensor.transpose, torch.transpose)  # type: ignore[attr-defined]


def rule(*functions: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Registers `rule(recorder, func, *args, **kwargs)` for torch functions. It may return NotImplemented."""

    def register(handler: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, handler))
        return handler

    return register


class Site(NamedTuple):
    number: int  # its place in the trace
    name: str
    terms: Callable[..., Terms]  # called with the output gradient, then the saved tensors


class _Tap(torch.autograd.Function):
    """The identity, with no copy. Unlike a tensor hook it survives an in-place change to a view."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, anchor: Tensor, wiring: tuple[list[Receiver], Site, int], *saved: Tensor
    ) -> Tensor:
        ctx.wiring = wiring
        ctx.save_for_backward(*saved)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        receivers, site, axis = ctx.wiring
        if not receivers:
            raise Unbatchable("the loss takes gradients itself")
        tensors = [gradient, *ctx.saved_tensors]
        first, *saved = [x.transpose(0, 1) for x in tensors] if axis else tensors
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


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (x for x in value if isinstance(x, Tensor))


class Recorder(TorchFunctionMode):
    def __init__(self, parameters: Mapping[str, Tensor], sketch: FactoredSketch, size: int, axes: Axes) -> None:
        super().__init__()
        self.size = size
        self.uses: Counter[Part] = Counter()
        self.trace: list[tuple[object, ...]] = []  # passes with one trace share one check of their batch axes
        self.inputs: list[tuple[str, Tensor]] | None = None  # filled only for that check
        self.reorderings: list[tuple[Tensor, Tensor]] = []  # an index, and whether it moves any example
        self.packings: list[tuple[Tensor, Tensor]] = []  # the sorting and unsorting of each packed sequence
        self.counting: object = None  # the one hook on saved tensors that is ours
        self.ragged = False  # whether rows have been picked by the data
        self._axes, self._asked = axes, Counter[str]()
        self._parameters = parameters
        self._parts = {id(parameter): sketch.parts[name] for name, parameter in parameters.items()}
        self._derived: dict[int, Derived] = {}
        self._receivers: list[Receiver] = []  # taps hold this and not the recorder, which would make a cycle
        self._anchor = torch.zeros(0, requires_grad=True, device=next(iter(parameters.values())).device)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        handler = RULES.get(func)
        if handler is not None and "out" not in kwargs:
            result = handler(self, func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple):
            inputs = [x for x in _tensors_in((*args, *kwargs.values())) if x.requires_grad]
            self._follow(func, args[0] if args else None, inputs, result)
        return result

    def _follow(self, func: Any, first: Any, inputs: list[Tensor], result: Any) -> None:
        """Marks the result as derived if all that it differentiably depends on is."""
        inputs = inputs[:1] if func in _LIKE and inputs and inputs[0] is first else inputs
        if not inputs or not all(map(self.parts, inputs)):
            return
        sources = list(dict.fromkeys(source for x in inputs for source in real_parts(self.parts(x))))
        for out in _tensors_in([result]):
            if out.grad_fn is not None and out.is_floating_point() and not any(out is x for x in inputs):
                derived = self.derive(out, sources, pull_by_autograd(out, sources, self._parameters))
                if (
                    func in _TRANSPOSES
                    and out.dim() == 2
                    and out.stride() == inputs[0].stride()[::-1] != inputs[0].stride()
                ):
                    derived.transpose_of = inputs[0]

    def derive(self, tensor: Tensor, sources: list[Part], pull: Callable[[Tensor], Terms]) -> Derived:
        self._derived[id(tensor)] = Derived(tensor, sources, pull)
        return self._derived[id(tensor)]

    def parts(self, tensor: Any) -> list[Part]:
        """A trainable parameter's place in each row of the table, or a derived tensor's stand-in, or nothing."""
        derived = self._derived.get(id(tensor))
        if derived is not None:
            return [derived] if derived.version == tensor._version else []
        return self._parts.get(id(tensor), [])

    def constant(self, tensor: Any) -> Any:
        return tensor.detach() if self.parts(tensor) else tensor

    def batch_axis(self, x: Tensor, features: int, parts: list[Part], second: bool = False) -> int | None:
        """The axis of a layer's input that runs over the examples; None if there are no `parts`, or no such axis.

        The first axis may hold several rows for each example. With `second`, time may come first.
        `features` is how many axes the layer itself needs. `checks` puts this guess to the test.
        """
        leading = x.shape[: x.dim() - features]
        if not parts or not x.numel() or self.parts(x) or not leading:
            return None
        fits = [axis for axis, length in enumerate(leading[: 1 + second]) if length == self.size]
        return self.choose_axis(parts, fits + ([0] if leading[0] % self.size == 0 and not self.ragged else []))

    def choose_axis(self, parts: list[Part], candidates: list[int]) -> int | None:
        """The first candidate, unless an earlier pass knew better: a batch size can equal any other length."""
        name, first = parts[0].block.name, next(iter(candidates), None)
        self._asked[name] += 1
        known = first if self.size == 1 else self._axes.setdefault((name, self._asked[name]), first)
        return known if known is None or known in candidates else first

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

        `x` is the input whose rows must belong to the same examples as those of `out`.
        """
        saving = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if saving and saving[0] is not self.counting:  # a recomputation would run without the rules
            raise Unbatchable("the model recomputes or moves its activations")
        if torch._C._functorch.maybe_current_level() is not None:
            raise Unbatchable("the model uses a transform from torch.func")
        name = parts[0].block.name
        self.uses.update(real_parts(parts))
        self.trace.append((name, out.dim(), axis, out.shape[axis] == self.size))
        if self.inputs is not None and x is not None:
            self.inputs.append((name, x.detach().transpose(0, axis).reshape(self.size, -1)[[0, -1]]))
        site = Site(len(self.trace) - 1, name, terms)
        return _Tap.apply(out, self._anchor, (self._receivers, site, axis), *(x.detach() for x in saved))

    def backward(self, losses: Tensor, weights: Tensor, receive: Receiver, again: bool) -> None:
        """Sends each site's output gradient to `receive`. With `again`, the graph is kept."""
        packed = {id(index) for pair in self.packings for index in pair}
        moves = [moved for index, moved in self.reorderings if id(index) not in packed]
        if moves and bool(torch.stack([moved.to(losses.device) for moved in moves]).any()):
            raise Unbatchable("the model selects or reorders along the batch axis")
        if not losses.requires_grad:
            return
        self._receivers.append(receive)
        try:
            inputs = [self._anchor, *self._parameters.values()]
            with torch.enable_grad():
                total = _Seed.apply(losses, weights)
            _, *loose = torch.autograd.grad(total, inputs, retain_graph=again, allow_unused=True)
        finally:
            self._receivers.clear()
        for name, gradient in zip(self._parameters, loose, strict=True):
            if gradient is not None:
                raise Unbatchable(f"no rule covers a use of {name!r}")


def as_multiplied(x: Tensor) -> Tensor:
    """A product's input as autocast would cast it. That copy is what the gradient is made of."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype == torch.float32:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x
